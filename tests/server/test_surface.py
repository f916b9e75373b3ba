"""vLLM's options and metrics that no other test shows the effect of, on one configured server."""

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import edited_copy
from tests.support.server import Server
from tests.support.traffic import CHAT, COMPLETIONS, HELLO, post

PLUGIN = """
from selfright.text.parsers.reasoning import ReasoningFormat
from selfright.text.parsers.registry import register

@register
class Brackets(ReasoningFormat):
    name = "brackets"
    start, end = "[THINK]", "[/THINK]"
"""
NO_EFFECT = {
    "swap-space": 4,
    "tokenizer-mode": "auto",
    "disable-log-requests": True,
    "enable-chunked-prefill": False,
}


@pytest.fixture(scope="module")
def configured(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("surface")
    repository = root / "hub" / "models--team--tiny"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, context in (("main", "a" * 40, 1024), ("v2", "b" * 40, 512)):
        (repository / "refs" / revision).write_text(commit)
        edited_copy(
            tiny_model,
            repository / "snapshots" / commit,
            lambda config, context=context: config.update(max_position_embeddings=context),
        )
    (root / "plugin.py").write_text(PLUGIN)
    options = {
        "download-dir": str(root / "hub"),
        "revision": "v2",
        "block-size": 32,
        "enable-prompt-tokens-details": False,
        "speculative-config": {"method": "ngram", "num_speculative_tokens": 3},
        "reasoning-parser-plugin": str(root / "plugin.py"),
        "reasoning-parser": "brackets",
        **NO_EFFECT,
    }
    (root / "serve.yaml").write_text(yaml.safe_dump(options))
    flags = ("--config", root / "serve.yaml")
    with Server("team/tiny", *flags, env={"HF_HUB_OFFLINE": "1"}) as running:
        yield running


def change_in_metrics(server, **body):
    def samples():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {
            (sample.name.removeprefix("vllm:"), sample.labels.get("finished_reason")): sample.value
            for family in families
            for sample in family.samples
            if sample.labels.get("model_name") == "team/tiny" and sample.labels["engine"] == "0"
        }

    before = samples()
    post(server, COMPLETIONS, **body)
    return {
        ":".join(filter(None, key)): value - before.get(key, 0) for key, value in samples().items()
    }


def test_the_revision_is_found_in_the_download_folder(configured):
    [model] = configured.http.get("/v1/models").json()["data"]
    assert (model["id"], model["max_model_len"]) == ("team/tiny", 512)
    assert all(f"--{name} has no effect" in configured.log for name in NO_EFFECT)


def test_a_plugins_parser_reads_the_reasoning_and_details_can_be_hidden(configured):
    forced = {"choice": ["[THINK]Hm.[/THINK]Yes."]}
    reply = post(configured, CHAT, messages=HELLO, structured_outputs=forced)
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Hm.", "Yes.")
    assert "prompt_tokens_details" not in reply["usage"]


def test_the_prefix_cache_counts_whole_pages(configured):
    request = {"prompt": list(range(100, 190)), "max_tokens": 1}
    assert change_in_metrics(configured, **request)["prefix_cache_hits_total"] == 0
    again = change_in_metrics(configured, **request)
    assert (again["prefix_cache_queries_total"], again["prefix_cache_hits_total"]) == (90, 64)


def test_drafts_are_counted_and_keep_to_their_length(configured):
    change = change_in_metrics(configured, prompt=[50] * 9, allowed_token_ids=[50], max_tokens=60)
    drafts, drafted, accepted = (
        change[f"spec_decode_num_{name}_total"]
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    assert 0 < drafts <= accepted == drafted <= 3 * drafts


def test_a_requests_times_add_up(configured):
    change = change_in_metrics(configured, prompt=[9, 8, 7], max_tokens=41, ignore_eos=True, seed=1)
    assert (change["request_success_total:length"], change["request_success_total:stop"]) == (1, 0)
    assert (change["request_prompt_tokens_sum"], change["request_generation_tokens_sum"]) == (3, 41)
    seconds = {name.removesuffix("_seconds_sum"): value for name, value in change.items()}
    first, decode = seconds["time_to_first_token"], seconds["request_decode_time"]
    assert 0 < seconds["request_queue_time"] + seconds["request_prefill_time"] <= first + 1e-6
    assert seconds["e2e_request_latency"] == pytest.approx(first + decode, abs=1e-3)
    assert seconds["inter_token_latency"] == pytest.approx(decode, abs=1e-6)
    assert seconds["request_time_per_output_token"] == pytest.approx(decode / 40, abs=1e-6)
