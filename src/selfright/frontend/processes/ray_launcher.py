"""Starts ranks on a Ray cluster. Ray itself is imported only by the driver, in its own process."""

from __future__ import annotations

import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import cached_property
from importlib.util import find_spec

from selfright.arguments.flags import read_variable
from selfright.arguments.values import number
from selfright.frontend.processes.interface import Rank
from selfright.frontend.processes.ray_relay import RemoteRank
from selfright.frontend.processes.ray_wire import Place, Placed, Refused
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError
from selfright.protocol.framing import FramedSocket
from selfright.system.children import module_command
from selfright.weights.files.copies import sampled_digest

_PLACEMENT_SECONDS = 60.0
_DRIVER_SECONDS = 120.0  # more, to reach the cluster and start actors
_EXIT_SECONDS = 10.0
# Everything else that a worker inherits is its own node's business.
_FORWARDED = ("SELFRIGHT_", "VLLM_", "NCCL_", "GLOO_", "TORCH_", "TRITON_")


class RayLauncher:
    def __init__(self, config: EngineConfig, environment: dict[str, str]) -> None:
        if find_spec("ray") is None:
            raise ConfigError("--distributed-executor-backend ray needs Ray. Run: pip install ray")
        self._config = config
        self._environment = environment | _this_scripts_cluster()
        self._seconds = read_variable(
            "SELFRIGHT_RAY_TIMEOUT", number.between(0.001, 86_400), _PLACEMENT_SECONDS, environment
        )
        self._lock = threading.Lock()
        self._closed = False
        self._driver = _Driver(self._environment)

    def launch(self, replica: int, replicas: int) -> Future[list[Rank]]:
        future: Future[list[Rank]] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(self._launch(replicas))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name=f"selfright-ray-{replica}", daemon=True).start()
        return future

    def keeps_cache(self, replica: int) -> bool:
        return False  # a replacement may be placed on other nodes

    def drop_cache(self, replica: int) -> None:
        pass

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._driver.close()  # its actors go with it, and their workers with them

    def _launch(self, replicas: int) -> list[Rank]:
        with ExitStack() as on_failure:
            with self._lock:
                if self._driver.has_ended and not self._closed:
                    self._driver.close()
                    self._driver = _Driver(self._environment)
                driver = self._driver
                channel = on_failure.enter_context(driver.lease())
            lease = FramedSocket[Placed | Refused](channel, Placed | Refused)
            lease.send(self._request(replicas))
            match lease.receive(self._seconds + _DRIVER_SECONDS):
                case [Placed(endpoints)]:
                    pass
                case [Refused(reason)]:
                    raise ConfigError(reason)
                case _:
                    raise ConfigError(driver.give_up("did not answer" if lease.open else "ended"))
            closed = itertools.count(1)

            def release() -> None:
                if next(closed) == len(endpoints):
                    lease.close()

            ranks: list[Rank] = []
            for endpoint in endpoints:
                try:
                    ranks.append(RemoteRank(endpoint, release))
                except OSError as error:
                    raise ConfigError(
                        f"The rank on {endpoint.address}, port {endpoint.port}, cannot be reached "
                        f"({error}). Nodes must accept connections from this host on any port."
                    ) from None
                on_failure.callback(ranks[-1].close)
            on_failure.pop_all()
            return ranks

    @cached_property
    def _copies(self) -> dict[str, str | None]:
        """Taken once, so that a replacement is held to the files that the first ranks had."""
        config = self._config
        draft = config.speculative.model if config.speculative else None
        paths = filter(None, (config.model, config.tokenizer, draft))
        return {path: sampled_digest(path) for path in paths}

    def _request(self, replicas: int) -> Place:
        config = self._config
        gpu = {"GPU": 1.0} if config.backend == "cuda" else {}
        return Place(
            ranks=config.tensor_parallel_size * config.pipeline_parallel_size,
            replicas=replicas,
            resources={"CPU": float(config.threads or 1), **gpu},
            copies=self._copies,
            environment={
                name: value
                for name, value in self._environment.items()
                if name.startswith(_FORWARDED) and name != "VLLM_API_KEY"
            },
            seconds=self._seconds,
        )


class _Driver:
    def __init__(self, environment: dict[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                module_command("selfright.frontend.processes.ray_driver", theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                cwd="/",  # Ray puts it on each worker's path, and ours may be a checkpoint's
                start_new_session=True,  # a signal to our group must leave the ranks for the drain
            )

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def lease(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):  # a dead driver shows as a lease that closes
            socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
        return ours

    def give_up(self, what: str) -> str:
        """Kills it, so that the next launch starts another, and says why."""
        self._kill()
        output = ""
        with suppress(OSError, ValueError):  # closed meanwhile
            self._log.seek(max(os.fstat(self._log.fileno()).st_size - 600, 0))
            output = " ".join(self._log.read().decode(errors="replace").split())
        return (
            f"The Ray driver {what}. Its last output: {output or 'none'}. "
            "Check RAY_ADDRESS, and the cluster with `ray status`."
        )

    def close(self) -> None:
        self._control.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._kill()
        self._log.close()

    def _kill(self) -> None:
        if not self.has_ended:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any cluster that it started
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)


def _this_scripts_cluster() -> dict[str, str]:
    """A script that has called ray.init means that cluster."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return {}
    return {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
