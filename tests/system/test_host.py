import os

import pytest

from selfright.system import host
from tests.support.fake_host import GiB, fake_host, write_files


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFRIGHT_HOST_ROOT", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("version", [1, 2])
def test_a_containers_limits_win_and_are_named(root, version):
    fake_host(root, version, memory=4 * GiB, quota=2)
    memory, cpus = host.memory_limit(), host.cpu_budget()
    assert (memory.value, cpus.value) == (4 * GiB, 2)
    assert f"cgroup v{version}" in memory.source and " /sys/fs/cgroup/memory" in memory.source
    assert "quota of 2 " in cpus.source and "64 CPUs" in cpus.source


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("limits", [{}, {"memory": 999 * GiB, "quota": 100}])
def test_without_a_tighter_limit_the_machine_is_the_limit(root, version, limits):
    fake_host(root, version, total_memory=16 * GiB, **limits)
    assert host.memory_limit() == (16 * GiB, "the machine's memory")
    assert host.cpu_budget() == (64, "the number of CPUs")


@pytest.mark.parametrize(("quota", "threads"), [(0.25, 1), (1, 1), (2.5, 2), (7.99, 7)])
def test_a_fractional_quota_is_never_overdrawn(root, quota, threads):
    fake_host(root, quota=quota)
    assert host.cpu_budget().value == threads


def test_the_tightest_of_nested_groups_wins(root):
    fake_host(root)
    pod = "sys/fs/cgroup/kubepods/pod1"
    write_files(
        root,
        {
            "proc/self/cgroup": "0::/kubepods/pod1/app",
            f"{pod}/memory.max": 3 * GiB,
            f"{pod}/cpu.max": "800000 100000",
            f"{pod}/app/memory.max": 5 * GiB,
            f"{pod}/app/cpu.max": "150000 50000",
            "sys/fs/cgroup/kubepods/pod2/memory.max": GiB,
        },
    )
    assert host.memory_limit().value == 3 * GiB
    assert host.memory_limit().source.endswith("/kubepods/pod1/memory.max")
    assert host.cpu_budget().value == 3
    write_files(root, {f"{pod}/app/memory.high": 2 * GiB})
    assert host.memory_limit().value == 2 * GiB


def test_docker_on_v1_mounts_its_own_group_as_the_top(root):
    fake_host(root, cgroup=1)
    write_files(
        root,
        {
            "proc/self/cgroup": "5:cpuset:/x\n4:memory:/docker/ab\n3:cpu,cpuacct:/docker/ab\n0::/",
            "proc/self/mountinfo": "1 0 0:1 /docker/ab /c\\040g/mem ro - cgroup cgroup rw,memory\n"
            "2 0 0:2 /x /cg/set ro shared:3 - cgroup cgroup rw,cpuset\n"
            "3 0 0:3 /docker/ab /cg/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct",
            "c g/mem/memory.limit_in_bytes": 6 * GiB,
            "cg/cpu,cpuacct/cpu.cfs_quota_us": 400_000,
            "cg/cpu,cpuacct/cpu.cfs_period_us": 100_000,
        },
    )
    assert (host.memory_limit().value, host.cpu_budget().value) == (6 * GiB, 4)
    write_files(root, {"c g/mem/memory.stat": f"cache 5\nhierarchical_memory_limit {2 * GiB}"})
    assert host.memory_limit().value == 2 * GiB


@pytest.mark.parametrize(
    ("version", "file"),
    [(1, "sys/fs/cgroup/memory/memory.oom_control"), (2, "sys/fs/cgroup/memory.events")],
)
def test_out_of_memory_kills_are_counted(root, version, file):
    fake_host(root, version)
    assert host.oom_kills() is None
    write_files(root, {file: "oom_kill_disable 0\noom 7\noom_kill 3"})
    assert host.oom_kills() == 3


def test_a_host_without_proc_still_has_limits(root):
    assert host.memory_limit().value == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert host.cpu_budget().value == len(os.sched_getaffinity(0))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="This machine lacks a second CPU")
def test_the_real_affinity_mask_is_followed():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        budget = host.cpu_budget()
    finally:
        os.sched_setaffinity(0, before)
    assert budget.value == 1 and "affinity" in budget.source
