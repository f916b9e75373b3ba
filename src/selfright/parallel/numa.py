"""Keeps each of a host's ranks on its own NUMA nodes, so that its weights lie in near memory."""

from __future__ import annotations

import os
from pathlib import Path

from selfright.protocol.messages import Placement
from selfright.system.host import parse_cpu_list

NODES_FOLDER = Path("/sys/devices/system/node")


def pin(placement: Placement) -> list[str]:
    """Notes for the log. Threads inherit the mask, so this comes before the kernels start theirs.

    Linux gives a thread memory from the node that it runs on, so no NUMA call is needed:
    containers often forbid those.
    """
    try:
        allowed = os.sched_getaffinity(0)
        nodes = [cpus & allowed for cpus in _nodes() if cpus & allowed]
        if len(nodes) < 2 or placement.slots < 2:
            return []
        cpus = share_of(nodes, placement.slot, placement.slots)
        if cpus is None:
            return [
                f"Ranks are not pinned, as {placement.slots} cannot be spread evenly over this "
                f"host's {len(nodes)} NUMA nodes."
            ]
        os.sched_setaffinity(0, cpus)
    except AttributeError:  # not Linux
        return []
    except OSError as error:
        return [f"Ranks are not pinned to NUMA nodes, as this host refuses it: {error}."]
    return [f"The {placement.slots} ranks on this host are pinned to its {len(nodes)} NUMA nodes."]


def share_of(nodes: list[set[int]], slot: int, slots: int) -> set[int] | None:
    """Neighbouring slots, which talk the most, share a node. None if any would be short of CPUs."""
    if (len(nodes) % slots and slots % len(nodes)) or len({len(cpus) for cpus in nodes}) > 1:
        return None
    first = slot % slots * len(nodes) // slots
    return set().union(*nodes[first : first + max(len(nodes) // slots, 1)])


def _nodes() -> list[set[int]]:
    lists = (file.read_text().strip() for file in NODES_FOLDER.glob("node*/cpulist"))
    return sorted((parse_cpu_list(text) for text in lists if text), key=min)
