"""The process that talks to Ray: `python -m selfright.frontend.processes.ray_driver SOCKET_FD`.

A Ray driver takes over signal handlers, and exits when it loses its cluster, so the front end
must not be one. Each file that arrives on the socket is a lease: it asks for one replica's
placement group, which is kept until the lease closes. The driver ends when the socket does.
"""

from __future__ import annotations

import itertools
import os
import socket
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from selfright.frontend.processes.interface import Location
from selfright.frontend.processes.ray_relay import RankHost
from selfright.frontend.processes.ray_wire import Endpoint, Place, Placed, Refused
from selfright.protocol.errors import ConfigError
from selfright.protocol.framing import FramedSocket

_OBJECT_STORE_BYTES = 80 << 20  # Ray's least; nothing is put in it
_ACTOR_SECONDS = 60.0


def keep_to_this_host() -> None:
    """Makes the Ray nodes that this process starts bind to loopback, and contact nobody.

    Ray would look for its address by way of a public name server. And even with reporting and the
    dashboard off, a head's dashboard process asks three clouds' metadata services where it runs.
    """
    from ray._private import ray_constants, services

    if not hasattr(ray_constants, "ENABLE_RAY_CLUSTER") or not hasattr(
        services, "start_api_server"
    ):
        raise ConfigError(
            f"Ray {ray.__version__} cannot be kept to this host. Start it with `ray start --head`."
        )
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    ray_constants.ENABLE_RAY_CLUSTER = False
    services.start_api_server = lambda *_, **__: ("", None)


def connect(cleanup: ExitStack) -> None:
    """Joins the cluster that RAY_ADDRESS or `ray start` names, or else starts one on this host."""
    from ray._private.utils import read_ray_address

    options: dict[str, Any] = {"address": os.environ.get("RAY_ADDRESS") or read_ray_address()}
    if options["address"] in (None, "local"):
        keep_to_this_host()
        folder = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
        options = {"address": "local", "include_dashboard": False}
        options |= {"object_store_memory": _OBJECT_STORE_BYTES}
        options |= {"_temp_dir": cleanup.enter_context(folder)}
    cleanup.callback(ray.shutdown)
    ray.init(log_to_driver=False, **options)


class SlotAllocator:
    """Numbers the ranks on each node, over all replicas."""

    def __init__(self) -> None:
        self._taken: dict[str, set[int]] = defaultdict(set)
        self._lock = threading.Lock()

    def take(self, nodes: list[str], expected: int, cleanup: ExitStack) -> list[tuple[int, int]]:
        """For each rank's node: its slot, and how many ranks that node has or is to have."""
        with self._lock:
            slots = []
            for taken in (self._taken[node] for node in nodes):
                slots.append(next(slot for slot in itertools.count() if slot not in taken))
                taken.add(slots[-1])
                cleanup.callback(taken.discard, slots[-1])
            counts = [max(max(self._taken[node]) + 1, expected) for node in nodes]
        return list(zip(slots, counts, strict=True))


def lease(channel: socket.socket, allocator: SlotAllocator, failure: str | None) -> None:
    front = FramedSocket[Place](channel, Place)
    with channel, ExitStack() as held:
        for request in front.receive(_ACTOR_SECONDS):
            try:
                if failure:
                    raise ConfigError(failure)
                front.send(Placed(place(request, allocator, held)))
            except ConfigError as error:
                front.send(Refused(str(error)))
            except Exception as error:
                front.send(Refused(f"Ray could not start the ranks: {_last_line(error)}"))
        while front.open:
            front.receive(3600)


def place(request: Place, allocator: SlotAllocator, held: ExitStack) -> list[Endpoint]:
    """A node that dies meanwhile costs one try, since Ray is slow to notice."""
    deadline = time.monotonic() + request.seconds
    while True:
        with ExitStack() as attempt:
            try:
                endpoints = _place_once(request, allocator, attempt, deadline)
            except ray.exceptions.RayActorError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(1)
                continue
            held.enter_context(attempt.pop_all())
            return endpoints


def _place_once(
    request: Place, allocator: SlotAllocator, held: ExitStack, deadline: float
) -> list[Endpoint]:
    # GPUs want fast links between them; on CPUs, each further node adds memory bandwidth.
    on_gpus = "GPU" in request.resources
    group = ray.util.placement_group(
        [request.resources] * request.ranks, "PACK" if on_gpus else "SPREAD"
    )
    held.callback(ray.util.remove_placement_group, group)
    if not group.wait(max(deadline - time.monotonic(), 1)):
        raise ConfigError(shortage(request, _alive_nodes(), ray.available_resources()))
    node_of = ray.util.placement_group_table(group)["bundles_to_node_id"]
    # Neighbouring ranks talk the most, so they share a node.
    bundles = sorted(range(request.ranks), key=node_of.get)
    actor = ray.remote(RankHost)
    hosts = [
        actor.options(
            num_cpus=request.resources["CPU"],
            num_gpus=request.resources.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
        ).remote(ray.util.get_node_ip_address, ray.get_gpu_ids)
        for bundle in bundles
    ]
    held.callback(hosts.clear)  # Ray ends an actor when its last handle goes
    paths = list(request.copies)
    found = ray.get([host.describe.remote(paths) for host in hosts], timeout=_ACTOR_SECONDS)

    nodes = [node_of[bundle] for bundle in bundles]
    expected = 0 if on_gpus else -(-request.ranks * request.replicas // len(_alive_nodes()))
    endpoints = []
    numbers = allocator.take(nodes, expected, held)
    for host, (address, port, secret, copies), slot in zip(hosts, found, numbers, strict=True):
        _check_copies(address, copies, request.copies)
        location = Location(address if len(set(nodes)) > 1 else None, *slot, own_gpu=on_gpus)
        host.serve.remote(location, request.environment)
        endpoints.append(Endpoint(address, port, secret, location))
    return endpoints


def _check_copies(node: str, found: dict[str, str | None], wanted: dict[str, str | None]) -> None:
    for path, digest in found.items():
        if digest is None or digest != wanted[path]:
            what = "no" if digest is None else "other weights or another config in"
            raise ConfigError(
                f"The node {node} has {what} {path}. Every node needs the same model at the same "
                "path: use a shared file system, or copy it with its file times (rsync -a)."
            )


def shortage(request: Place, nodes: list[dict[str, float]], free: dict[str, float]) -> str:
    kinds = []
    for kind, each in request.resources.items():
        sizes = [node.get(kind, 0) for node in nodes]
        needed = each * request.ranks
        missing = needed - free.get(kind, 0)
        kinds.append(
            f"{needed:g} {kind} ({each:g} for each rank) where {free.get(kind, 0):g} of "
            f"{sum(sizes):g} are free and the largest node has {max(sizes, default=0):g}"
            + (f", so {missing:g} {kind} missing" if missing > 0 else "")
        )
    return (
        f"After {request.seconds:g} s, the Ray cluster of {len(nodes)} node(s) has no room for "
        f"{request.ranks} rank(s). They need {'; and '.join(kinds)}. Add nodes, or lower "
        "--threads or the parallel sizes. SELFRIGHT_RAY_TIMEOUT gives an autoscaler more time."
    )


def _alive_nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _last_line(error: Exception) -> str:
    """Ray wraps a cause in pages of its own traceback."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[-1][:500] if lines else ''}"


def main() -> None:
    control, allocator, failure = socket.socket(fileno=int(sys.argv[1])), SlotAllocator(), None
    control.set_inheritable(False)
    with ExitStack() as cleanup:
        try:
            connect(cleanup)
        except Exception as error:
            failure = (
                f"Ray could not be joined or started ({_last_line(error)}). Check RAY_ADDRESS."
            )
        with suppress(OSError):
            while files := socket.recv_fds(control, 1, 1)[1]:
                arguments = (socket.socket(fileno=files[0]), allocator, failure)
                threading.Thread(target=lease, args=arguments, daemon=True).start()


if __name__ == "__main__":
    main()
