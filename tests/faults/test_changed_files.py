"""What a replacement worker does about files that were replaced under a running engine."""

import os
import shutil
import signal

import pytest
from msgspec.structs import replace

import selfright
from selfright.protocol.errors import EngineDeadError
from tests.faults.support import (
    DEADLINE,
    interrupted,
    running_engine,
    stream_all,
    tiny_config,
    varied_jobs,
    worker_of,
)
from tests.support.server import wait_until


def test_identical_copies_are_no_change_but_an_upgrade_is_refused(faults, tmp_path, monkeypatch):
    config, jobs = tiny_config(), varied_jobs()
    model = shutil.copytree(config.model, tmp_path / "model")
    module = tmp_path / "package" / "module.py"
    module.parent.mkdir()
    module.write_text("release = 1")
    monkeypatch.setattr(selfright, "__path__", [*selfright.__path__, str(module.parent)])
    environment = faults.environment | {"SELFRIGHT_MAX_RESTARTS": "1"}
    with running_engine(replace(config, model=str(model)), environment) as engine:
        undisturbed = stream_all(engine, jobs)
        wait_until(lambda: engine.supervisor.replica_set._contents)
        for file in (module, *model.glob("*.safetensors")):
            file.write_bytes(file.read_bytes())
        assert interrupted(engine, faults, jobs, signal.SIGKILL) == undisturbed

        module.write_text("release = 2")
        os.kill(worker_of(engine), signal.SIGKILL)
        engine.supervisor.stopped.result(DEADLINE)
        with pytest.raises(EngineDeadError, match=r"installed files have changed(.|\n)*SIGHUP"):
            stream_all(engine, jobs)
