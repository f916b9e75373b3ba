"""What this host lets the process use: memory and CPUs, each with the source of its limit.

A container sees all of the host in /proc, so its control group, and every group above that one,
is asked too. SELFRIGHT_HOST_ROOT names a folder to read in place of "/".
"""

from __future__ import annotations

import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class Limit(NamedTuple):
    value: int
    source: str  # a phrase to follow "set by"


def memory_limit() -> Limit:
    """Bytes: the least of the machine's memory and the control groups' limits."""
    total = _statistic(_root() / "proc/meminfo", "MemTotal:")
    total = total * 1024 if total else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [Limit(total, "the machine's memory")]
    for version, folder in _cgroups("memory"):
        # Past memory.high a process is not killed, but it is slowed almost to a halt.
        names = ["memory.max", "memory.high"] if version == 2 else ["memory.limit_in_bytes"]
        found = [(_number(_read(folder / name)), folder / name) for name in names]
        # Version 1 also reports the limits of groups above, which a container cannot see.
        stat = folder / "memory.stat"
        found.append((_statistic(stat, "hierarchical_memory_limit"), stat))
        limits += [
            Limit(value, f"the container's cgroup v{version} limit in {_shown(file)}")
            for value, file in found
            if value
        ]
    return min(limits, key=lambda limit: limit.value)


def memory_available() -> int | None:
    """Bytes that the machine could give without swapping, where it says."""
    available = _statistic(_root() / "proc/meminfo", "MemAvailable:")
    return None if available is None else available * 1024


def release_free_memory() -> None:
    """glibc keeps what other threads have freed, such as a whole tokenizer, until it is told."""
    import ctypes

    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def oom_kills() -> int | None:
    """A count that rises when the kernel kills a process here for want of memory."""
    for version, folder in _cgroups("memory"):
        file = folder / ("memory.events" if version == 2 else "memory.oom_control")
        if (kills := _statistic(file, "oom_kill")) is not None:
            return kills
    return _statistic(_root() / "proc/vmstat", "oom_kill")


def cpu_budget() -> Limit:
    """Threads that can be kept busy: the least of the usable CPUs and the CPU quotas."""
    usable, present = _cpus()
    if usable < present:
        limits = [Limit(usable, f"the CPU affinity mask ({usable} of {present} CPUs)")]
    else:
        limits = [Limit(usable, "the number of CPUs")]
    for version, folder in _cgroups("cpu"):
        if version == 2:
            file = folder / "cpu.max"
            quota, _, period = _read(file).partition(" ")
        else:
            file = folder / "cpu.cfs_quota_us"
            quota, period = _read(file), _read(folder / "cpu.cfs_period_us")
        if (allowed := _number(quota)) and (whole := _number(period)):
            # Rounded down: a thread that overdraws the quota gets all the others paused too.
            source = (
                f"the container's cgroup v{version} CPU quota of {allowed / whole:g} "
                f"in {_shown(file)}, on a host with {present} CPUs"
            )
            limits.append(Limit(max(allowed // whole, 1), source))
    return min(limits, key=lambda limit: limit.value)


def allow_open_files(count: int) -> None:
    """As far as the hard limit lets it. The usual 1,024 is too few for one file a stream."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def parse_cpu_list(text: str) -> set[int]:
    """The CPUs in a list such as "0-3,8". Raises ValueError if it is not one."""
    cpus: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,5})(?:-(\d{1,5}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"{part!r} is not a CPU or a range of CPUs")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return cpus


def format_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} {unit}" if unit in ("bytes", "KiB") else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.2f} TiB"


def _root() -> Path:
    return Path(os.environ.get("SELFRIGHT_HOST_ROOT") or "/")


def _shown(file: Path) -> Path:
    return "/" / file.relative_to(_root())


def _cpus() -> tuple[int, int]:
    """How many CPUs this process may run on, and how many the host has."""
    online = _read(_root() / "sys/devices/system/cpu/online")
    present = len(parse_cpu_list(online)) if online else os.cpu_count() or 1
    if online and _root() != Path("/"):
        return present, present  # our own affinity says nothing of another host
    try:
        return len(os.sched_getaffinity(0)), present
    except (AttributeError, OSError):  # not Linux, or a forbidden system call
        return present, present


def _cgroups(controller: str) -> Iterator[tuple[int, Path]]:
    """(version, folder) of this process's groups, from its own up to the highest visible."""
    for line in _read(_root() / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        version = 1 if controllers else 2
        mounted_group, mount_point = _mount(version, controller)
        path = PurePosixPath(group)
        # A group outside the mounted one belongs to another namespace: the mount itself is ours.
        inside = path.is_relative_to(mounted_group) and ".." not in path.parts
        parts = path.relative_to(mounted_group).parts if inside else ()
        for depth in range(len(parts), -1, -1):
            yield version, _root().joinpath(mount_point.lstrip("/"), *parts[:depth])


def _mount(version: int, controller: str) -> tuple[str, str]:
    """Which group of a hierarchy is mounted, and where."""
    for line in _read(_root() / "proc/self/mountinfo").splitlines():
        place, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split(" ")[0], filesystem.split(" ")[-1].split(",")
        if kind == "cgroup2" if version == 2 else kind == "cgroup" and controller in options:
            group, point = (
                re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
                for field in place.split(" ")[3:5]
            )
            return group, point
    return "/", "/sys/fs/cgroup" if version == 2 else f"/sys/fs/cgroup/{controller}"


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(text: str) -> int | None:
    """None for "max" and "-1", which both mean no limit."""
    return int(text) if text.isdecimal() else None


def _statistic(file: Path, name: str) -> int | None:
    match = re.search(rf"^{re.escape(name)}\s+(\d+)", _read(file), re.MULTILINE)
    return int(match[1]) if match else None
