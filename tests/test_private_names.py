"""The private names of Ray and torch that have no public equivalent. A release may move them."""

import inspect
from datetime import timedelta

import pytest


def test_ray_keeps_to_loopback_and_starts_no_dashboard_when_told_to(monkeypatch):
    from ray._private import node, ray_constants, services

    from selfright.frontend.processes.ray_driver import keep_to_this_host

    # All that it changes is put back afterwards.
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "start_api_server", services.start_api_server)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    keep_to_this_host()

    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services.get_node_ip_address)
    started = ", process_info = ray._private.services.start_api_server("
    assert started in inspect.getsource(node.Node.start_api_server)
    assert services.start_api_server() == ("", None)


def test_ray_reads_the_address_that_ray_start_wrote_and_takes_a_temporary_folder(tmp_path):
    import ray
    from ray._private.utils import read_ray_address, write_ray_address

    assert read_ray_address(str(tmp_path)) is None
    write_ray_address("127.0.0.1:1234", str(tmp_path))
    assert read_ray_address(str(tmp_path)) == "127.0.0.1:1234"
    assert '"_temp_dir"' in inspect.getsource(ray.init)


def test_torchs_group_options_hold_a_timeout_and_gloos_devices():
    import torch.distributed as dist
    from torch._C._distributed_c10d import Backend

    options = dist.ProcessGroupGloo._Options()
    options._timeout = timedelta(seconds=3)
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1", lazy_init=False)]
    assert (options._timeout.seconds, len(options._devices)) == (3, 1)
    with pytest.raises(AttributeError):  # so a name that has moved cannot be set in silence
        options._no_such_option = None
    # NCCL's options, which a CPU build lacks, inherit their timeout from the same class.
    assert "_timeout" in vars(Backend.Options)
