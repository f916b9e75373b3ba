"""Builds the /proc and /sys of a container, for SELFRIGHT_HOST_ROOT to point at."""

GiB = 2**30


def write_files(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")


def fake_host(root, cgroup=2, memory=None, quota=None, cpus=64, total_memory=256 * GiB):
    """The environment for a container of `memory` bytes and `quota` CPUs; None is no limit."""
    files = {
        "proc/meminfo": f"MemTotal: {total_memory // 1024} kB\n"
        f"MemAvailable: {total_memory // 1024} kB",
        "sys/devices/system/cpu/online": f"0-{cpus - 1}",
    }
    microseconds = quota and int(quota * 100_000)
    if cgroup == 2:
        files |= {
            "proc/self/cgroup": "0::/",
            "sys/fs/cgroup/memory.max": memory or "max",
            "sys/fs/cgroup/cpu.max": f"{microseconds or 'max'} 100000",
        }
    else:
        files |= {
            "proc/self/cgroup": "4:memory:/\n3:cpu,cpuacct:/",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": memory or 9223372036854771712,
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": microseconds or -1,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100_000,
        }
    write_files(root, files)
    return {"SELFRIGHT_HOST_ROOT": str(root)}
