"""What the front end says to its Ray driver and to the actors that host ranks."""

from __future__ import annotations

import msgspec

from selfright.frontend.processes.interface import ExitReport, Location, ProgressSnapshot


class Place(msgspec.Struct, tag=True):
    """Asks the driver for one replica's actors. It keeps them until this connection closes."""

    ranks: int
    replicas: int
    resources: dict[str, float]  # of each rank
    copies: dict[str, str | None]  # the paths that every node must have, with their digests
    environment: dict[str, str]
    seconds: float


class Endpoint(msgspec.Struct):
    """Where an actor listens. It starts its worker for the first caller that knows the secret."""

    address: str
    port: int
    secret: bytes
    location: Location


class Placed(msgspec.Struct, tag=True):
    endpoints: list[Endpoint]


class Refused(msgspec.Struct, tag=True):
    reason: str


class Started(msgspec.Struct, tag=True):
    pid: int


class ProgressUpdate(msgspec.Struct, tag=True):
    snapshot: ProgressSnapshot


class Output(msgspec.Struct, tag=True):
    line: str


class Disconnected(msgspec.Struct, tag=True):
    pass


class End(msgspec.Struct, tag=True):
    grace: float


class Ended(msgspec.Struct, tag=True):
    exit_report: ExitReport
