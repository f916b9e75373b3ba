"""The pytest plugin under which vLLM's server tests run. The tests themselves are not edited.

Their helpers reach into vLLM's internals to start a server and to download models, so those
modules are replaced here.
"""

import shutil
import sys
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType

import openai
import pytest
import transformers
from huggingface_hub import HfApi
from selfright.utils.network_utils import get_open_port

from scripts.vllm_check import exclusions, stand_ins
from scripts.vllm_check.server import serving
from scripts.vllm_check.workspace import CACHE, SOURCE, Results

_RESULTS = Results("tests")


class RemoteOpenAIServer:
    def __init__(self, model, flags, *, env_dict=None, auto_port=True, max_wait_seconds=None):
        flags = [*map(str, flags), "--seed", "0"]
        if auto_port:
            flags += ["--port", str(get_open_port())]
        self.url_root = f"http://127.0.0.1:{flags[flags.index('--port') + 1]}"
        # The stand-in's context is shorter than some that the tests ask for, and never reach.
        variables = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", **(env_dict or {})}
        self._serving = serving(["vllm", "serve", model, *flags], variables)

    def __enter__(self):
        self._serving.__enter__()
        return self

    def __exit__(self, *failure):
        return self._serving.__exit__(*failure)

    def url_for(self, *parts):
        return "/".join([self.url_root, *(part.strip("/") for part in parts)])

    def get_async_client(self, **options):
        defaults = {"base_url": self.url_for("v1"), "api_key": "unused", "max_retries": 0}
        return openai.AsyncOpenAI(**defaults | options)


class _Reference(nullcontext):
    """A model in transformers, as far as the tests of prompt embeddings use one."""

    def __init__(self, name):
        super().__init__(self)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def wrap_device(self, inputs):
        return inputs

    def get_prompt_embeddings(self, prompts):
        return [self.model.get_input_embeddings().weight[self.tokenizer.encode(p)] for p in prompts]


@pytest.fixture(scope="session")
def hf_runner():
    return _Reference


def _config_alone(model, **_):
    """What the one test that downloads by hand asks for: no tokenizer, and no weights."""
    (folder := CACHE / "config-alone").mkdir(exist_ok=True)
    shutil.copyfile(Path(model, "config.json"), folder / "config.json")
    return str(folder)


def _module(name, **attributes):
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(attributes)


def pytest_configure():
    needs_gpu = pytest.mark.skip("needs a GPU")
    _module(
        "tests.utils",
        RemoteOpenAIServer=RemoteOpenAIServer,
        VLLM_PATH=SOURCE,
        ROCM_EXTRA_ARGS=[],
        requires_fp8=needs_gpu,
        multi_gpu_only=lambda num_gpus: needs_gpu,
    )
    _module(
        "tests.entrypoints.unit_tests.openai.chat_completion.test_logprob_token_ids",
        MODEL_NAME="Qwen/Qwen2.5-1.5B-Instruct",
    )
    _module("vllm.model_executor.model_loader.weight_utils", download_weights_from_hf=_config_alone)
    HfApi.snapshot_download = lambda *_, **__: str(stand_ins.ADAPTER)  # they fetch only adapters


def pytest_ignore_collect(collection_path):
    return exclusions.of_file(_name(collection_path)) is not None or None


def pytest_collectreport(report):
    if report.nodeid.endswith(".py"):
        _RESULTS.add(_name(report.nodeid), report.outcome, report.longreprtext[-1000:])


@pytest.hookimpl(tryfirst=True)  # before -k, so that the report counts every test
def pytest_collection_modifyitems(items):
    known, settled = _RESULTS.read(), _RESULTS.settled()
    for name in (_name(item.nodeid) for item in items):
        if name not in known:
            _RESULTS.add(name, "not run")
    passed_over = settled | {name for name in _RESULTS.read() if exclusions.of_test(name)}
    items[:] = [item for item in items if _name(item.nodeid) not in passed_over]


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        crash = getattr(report.longrepr, "reprcrash", None)
        message = f"{crash.message}\n{report.longreprtext[-1500:]}" if crash else ""
        _RESULTS.add(_name(report.nodeid), report.outcome, message or report.longreprtext)


def _name(path):
    return str(path).partition(f"{exclusions.FOLDER}/")[2]
