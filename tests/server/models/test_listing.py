"""Which models a command line names, and the arithmetic of their room."""

import shlex
from types import SimpleNamespace

import pytest

from selfright.arguments.parser import read_command_line
from selfright.cli.serve import server_options
from selfright.cli.served_models import list_models, memory_budget, wants_a_pool
from selfright.protocol.errors import ConfigError
from selfright.protocol.sizing import Sizing
from selfright.server.models.room import COMMON_BYTES, Room
from selfright.server.options import FLAGS
from tests.support.fake_host import GiB, fake_host, write_files


def listed(line):
    shared, given = read_command_line(shlex.split(line), "serve", "", FLAGS, "", True)
    options = server_options(given)
    if not wants_a_pool(options):
        return None
    models = list_models({"device": "cpu"} | shared, options)
    return models, memory_budget(models, options)


def test_one_model_is_pooled_only_when_that_is_asked_for():
    assert listed("a") is listed("--model a --sleep-idle-seconds -1") is None
    for flags in ("--sleep-idle-seconds 5", "--models-memory 1G", "--pinned-models a"):
        assert len(listed(f"a {flags}")[0]) == 1


def test_a_models_own_settings_win_over_those_for_all(tmp_path):
    files = ("m/c/config.json", "m/d.gguf", "m/mmproj-d.gguf", "m/notes.txt", "m/empty/x")
    parts = (f"m/e-0000{part}-of-00002.gguf" for part in (1, 2))
    write_files(tmp_path, dict.fromkeys((*files, *parts), ""))
    (tmp_path / "c.yaml").write_text(
        f"max-num-seqs: 8\nmax-model-len: 4k\nmodels-dir: {tmp_path}/m\nmodels:\n- a\n"
        f"- model: {tmp_path}/m/c\n  served-model-name: [sea, see]\n  max-num-seqs: 2\n"
        "  max-model-len: 99\n  no-enable-prefix-caching: true\n  pinned: true\n"
        "  reasoning-parser: qwen3\n"
    )
    (a, c, *found), _ = listed(f"--config {tmp_path}/c.yaml")
    assert [each.config.served_model_names for each in found] == [("d",), ("e-00001-of-00002",)]
    assert (a.config.served_model_names, c.config.served_model_names) == (("a",), ("sea", "see"))
    assert (a.config.max_num_seqs, a.config.max_model_len, a.longest_context) == (8, None, 4000)
    assert (c.config.max_num_seqs, c.config.max_model_len, c.longest_context) == (2, 99, None)
    assert (a.pinned, a.config.enable_prefix_caching, a.options.reasoning_parser) == (0, 1, None)
    assert (c.pinned, c.config.enable_prefix_caching, c.options.reasoning_parser) == (1, 0, "qwen3")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a a", "2 models or adapters are named 'a'"),
        ("a b --served-model-name x", "--served-model-name is for one model"),
        ("a b --enable-lora --lora-modules x=y", "--lora-modules is for one model"),
        ("""--models '{"model": "a", "lora-modules": "x=y"}'""", "model a: .*--enable-lora"),
        ("""--models '{"model": "a", "port": 1}'""", "port is the whole server's"),
        ("""--models '{"model": "a", "threds": 1}'""", "model a: .*Did you mean --threads"),
        ("""--models '{"name": "a"}'""", "--models must be a list of models"),
        ("a b --pinned-models c", "--pinned-models names 'c'"),
        ("a b --pinned-models a --models-max 1", "--models-max 1 is too few"),
        ("a b --models-memory 9G", "--models-memory is 9.0 GiB, but the limit is 8.0 GiB"),
        ("a b --device cuda", "--models-memory must say"),
        ("a b --distributed-executor-backend ray", "would run on Ray"),
        ("--models-dir /nonesuch", "/nonesuch cannot be read"),
        ("--models-max 2", "1 to 1024 models; got 0"),
    ],
)
def test_a_list_that_cannot_be_served_is_refused_by_name(line, words, tmp_path, monkeypatch):
    monkeypatch.setenv(*fake_host(tmp_path, memory=8 * GiB).popitem())
    assert listed("a b")[1].value == int(0.9 * 8 * GiB)
    with pytest.raises(ConfigError, match=words):
        listed(line)


def test_a_cache_holds_one_context_and_grows_to_an_equal_share():
    def grant(least, most):
        sizes = {"least_bytes": COMMON_BYTES + least, "most_bytes": COMMON_BYTES + most}
        sizing = Sizing(**sizes, context=1, purpose="generate", takes_images=False)
        return Room(COMMON_BYTES + 90, 3).grant(sizing)

    assert [grant(5, 10), grant(5, 80), grant(50, 80)] == [10, 30, 50]


def test_the_earliest_leave_but_none_without_need():
    small, large, latest = (SimpleNamespace(reserved=size) for size in (10, 50, 30))
    room, order = Room(COMMON_BYTES + 100, 4), [small, large, latest]
    assert room.who_leaves(10, [], order) == []
    assert room.who_leaves(20, [], order) == [small]
    assert room.who_leaves(40, [], order) == [large]
    assert room.who_leaves(60, [large], [small]) is None
    assert Room(room.budget, 3).who_leaves(1, [], order) == [small]
