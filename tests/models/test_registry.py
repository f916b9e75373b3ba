"""A family from another package reaches the worker, which is a process of its own."""

import os
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace

from selfright import LLM, ModelRegistry, SamplingParams
from selfright.models.registry import check_architecture, read_checkpoint
from selfright.models.settings import split_architecture
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import CheckpointError, ConfigError
from selfright.worker.start.plan import make_plan
from tests.models.support import of_next_tokens, reported
from tests.support.checkpoint_recipes import IMAGE_TOKEN
from tests.support.checkpoints import edited_copy, random_checkpoint, reference

# The example in docs/models.md.
PLUGIN = """
from selfright.models.llama import Llama


class Harbour(Llama):
    def window(self, index):
        return self.settings.size("horizon")
"""
# Its configs name the context in their own way, and leave it out where it is the usual one.
OWN_CONTEXT = """
from selfright.models.gpt2 import GPT2


class Harbour(GPT2):
    defaults = {**GPT2.defaults, "reach": 256}

    @classmethod
    def context_limit(cls, settings):
        return settings.size("reach")
"""


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(ModelRegistry, "_registered", {})


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "site"
    folder.mkdir()
    (folder / "harbour_models.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(folder)
    yield folder
    sys.modules.pop("harbour_models", None)


def assert_runs_as_mistral(tmp_path):
    def rename(config):
        config.update(architectures=["HarbourForCausalLM"], horizon=config.pop("sliding_window"))

    folder = edited_copy(random_checkpoint("mistral"), tmp_path / "model", rename)
    tokens, expected = reference("mistral")
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, logprobs=0, detokenize=False)
    with LLM(folder, skip_tokenizer_init=True, dtype="float32") as llm:
        [output] = llm.generate({"prompt_token_ids": tokens.tolist()}, params, use_tqdm=False)
    tokens, actual = reported(output)
    assert np.abs(actual - of_next_tokens(expected, tokens)).max() < 0.001
    assert "HarbourForCausalLM" in ModelRegistry.get_supported_archs()


def test_a_registered_class(package, tmp_path):
    from harbour_models import Harbour

    ModelRegistry.register_model("HarbourForCausalLM", Harbour)
    assert_runs_as_mistral(tmp_path)


def test_a_registered_name_is_imported_only_by_the_worker(package, tmp_path):
    ModelRegistry.register_model("HarbourForCausalLM", "harbour_models:Harbour")
    assert_runs_as_mistral(tmp_path)
    assert "harbour_models" not in sys.modules


def test_an_entry_point(package, tmp_path, monkeypatch):
    metadata = package / "harbour_models-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: harbour-models\nVersion: 1.0")
    (metadata / "entry_points.txt").write_text(
        "[selfright.models]\nHarbourForCausalLM = harbour_models:Harbour\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(package), prepend=os.pathsep)
    assert_runs_as_mistral(tmp_path)


def test_a_family_states_its_own_context(package, tmp_path):
    def rename(config):
        config.update(architectures=["HarbourForCausalLM"], n_positions=None)

    (package / "harbour_models.py").write_text(OWN_CONTEXT)
    ModelRegistry.register_model("HarbourForCausalLM", "harbour_models:Harbour")
    folder = edited_copy(random_checkpoint("gpt2"), tmp_path / "model", rename)
    config = ModelRegistry.attach(EngineConfig(model=str(folder)))
    assert make_plan(config).settled.max_model_len == 256
    with pytest.raises(ConfigError, match="257 is more than the 256 tokens"):
        make_plan(replace(config, max_model_len=257))


def test_an_unknown_family_is_named_whatever_its_config_lacks(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["MambaForCausalLM"]}')
    with pytest.raises(CheckpointError, match=r"\(MambaForCausalLM\) is not supported"):
        make_plan(EngineConfig(model=str(tmp_path), load_format="dummy"))


def test_a_class_that_cannot_be_imported_is_named():
    ModelRegistry.register_model("LlamaForCausalLM", "no_such_package:Model")
    with pytest.raises(Exception, match="no_such_package:Model cannot be imported"):
        LLM(random_checkpoint("llama"), skip_tokenizer_init=True)


def test_a_class_in_the_script_itself_is_refused():
    script = "import selfright\nclass Mine: ...\nselfright.ModelRegistry.register_model('X', Mine)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "cannot import __main__:Mine. Define the class at the top level" in done.stderr


def test_a_local_class_or_a_malformed_name_is_refused():
    class Local: ...

    with pytest.raises(ConfigError, match="top level of a module"):
        ModelRegistry.register_model("X", Local)
    with pytest.raises(ConfigError, match="module:Class"):
        ModelRegistry.register_model("X", "harbour_models.Harbour")


def test_the_front_end_imports_no_family_and_no_worker_code():
    script = """if True:
        import sys, numpy, selfright
        llm = selfright.LLM(sys.argv[1], skip_tokenizer_init=True)
        image = numpy.zeros((64, 64, 3), "uint8")
        prompt = {"prompt_token_ids": [9, int(sys.argv[2])], "multi_modal_data": {"image": image}}
        [output] = llm.generate(prompt, selfright.SamplingParams(max_tokens=1, detokenize=False))
        print(len(output.prompt_token_ids), *sys.modules)
    """
    command = [sys.executable, "-c", script, random_checkpoint("qwen3_5"), str(IMAGE_TOKEN)]
    length, *modules = subprocess.check_output(command, text=True).split()
    assert length == "5" and "selfright.models.registry" in modules
    worker = ("worker", "backends.cpu", "cache", "parallel", "models.transformer", "models.blocks")
    assert not {f"selfright.{name}" for name in worker} & set(modules)


def test_every_built_in_architecture_finds_its_own_family(tmp_path):
    names = ModelRegistry.get_supported_archs()
    assert {"GptOssForCausalLM", "Qwen3ForSequenceClassification", "XLMRobertaModel"} <= set(names)
    owners = {}
    for name in names:
        (tmp_path / "config.json").write_text(f'{{"architectures": ["{name}"]}}')
        found = check_architecture(read_checkpoint(tmp_path), EngineConfig(model=""))
        stems = [split_architecture(own)[0] for own in pkgutil.resolve_name(found).architectures]
        assert split_architecture(name)[0] in stems
        assert owners.setdefault(stems[0], found) == found, "two families have one name"
