"""From a plan to a step loop that has served a real request."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from selfright.cache.manager import Cache
from selfright.engine.grammar import GrammarCompiler
from selfright.engine.loop import StepLoop
from selfright.engine.pace import Pace
from selfright.engine.plan import Plan, end_token_ids, step_limits
from selfright.engine.recording import Recording
from selfright.engine.runner import Runner
from selfright.engine.scheduler import Scheduler
from selfright.engine.speculation.draft_model import DraftModelProposer
from selfright.engine.speculation.lookup import LookupProposer
from selfright.engine.speculation.proposer import Proposer
from selfright.errors import ConfigError
from selfright.messages import Fault, Sampling, SequenceSpec, Settled
from selfright.progress import ProgressPage

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_WARM_UP_PROMPT = 17  # one past the usual page


def load(
    plan: Plan,
    progress: ProgressPage | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> StepLoop:
    """Reads the weights and reserves the cache. Raises ConfigError if the plan does not fit."""
    config, settled = plan.config, plan.settled
    if settled is None:
        raise ConfigError(plan.refusal)
    for recording in plan.recordings:
        recording.backend.load(on_progress)

    def cache_for(recording: Recording, settled: Settled) -> Cache:
        states = settled.states if recording.backend.footprint().state_bytes else 0
        recording.backend.allocate_cache(settled.pages, states)
        return Cache(settled.pages, states, config.block_size, config.enable_prefix_caching)

    def load_tokenizer() -> LLTokenizer:
        from selfright.text.grammar.vocabulary import grammar_tokenizer

        return grammar_tokenizer(config, end_token_ids(plan.checkpoint), vocab_size)

    pace, limits, vocab_size = Pace(), step_limits(config), plan.target.model.vocab_size
    proposer: Proposer | None = None
    if config.speculative and plan.draft:
        cache, most = cache_for(plan.draft, settled), config.speculative.num_speculative_tokens
        proposer = DraftModelProposer(plan.draft, cache, plan.target, pace, most, limits.rows)
    elif config.speculative:
        proposer = LookupProposer(config.speculative, pace, config.enable_prefix_caching)
    by_priority = config.scheduling_policy == "priority"
    return StepLoop(
        Scheduler(cache_for(plan.target, settled), limits, pace, by_priority),
        Runner(plan.target),
        pace,
        GrammarCompiler(load_tokenizer),
        proposer,
        progress,
        vocab_size,
        settled.max_model_len,
    )


def warm_up(loop: StepLoop) -> Fault | None:
    """Runs a request through prefill, decode and the cache. All that stays is the measured pace."""
    length = min(_WARM_UP_PROMPT, max(loop.context - 2, 1))
    sampling = Sampling(
        seed=0,
        max_tokens=2,
        vocab_limit=loop.vocab_size,
        top_p=0.9,
        repetition_penalty=1.1,
        logprobs=1,
    )
    prompt = [token % loop.vocab_size for token in range(1, length + 1)]
    loop.submit([SequenceSpec(id=0, prompt=prompt, sampling=sampling)])
    while loop.busy:
        for update in loop.step().updates:
            if update.fault:
                return update.fault
    if loop.runner.images:
        loop.runner.images.warm_up()
    loop.reset_prefix_cache()
    return None
