"""A back end of integers. It really reads its pages and states, so a wrong one shows.

Its "logprob" is a hash of the whole context. Its text mostly counts in a cycle, so that drafts
are often right and sometimes wrong.
"""

from types import SimpleNamespace

from selfright.backends.interface import NON_FINITE, Drawn, Footprint
from selfright.config import EngineConfig
from selfright.engine.plan import Plan
from selfright.engine.recording import Recording
from selfright.engine.rules import uniform
from selfright.engine.startup import load
from selfright.messages import Settled

VOCABULARY = 12
POISON = 11  # a context that holds it gives non-finite logits
PAGE = 4


def _digest(context):
    return hash(tuple(context)) % 1_000_003


def _next_token(context, random, quirk=0):
    surprise = _digest(context) + quirk + int(random * 7)
    return surprise % 9 if surprise % 7 == 0 else (context[-1] + 1) % 5


def expected(spec, choice):
    """The tokens, their "logprobs" and the prompt's, worked out with no cache or scheduler."""
    tokens, sampling = list(spec.prompt), spec.sampling
    for position in range(sampling.max_tokens):
        random = uniform(sampling.seed, choice, position) if sampling.temperature else 0
        tokens.append(_next_token(tokens, random))
        if tokens[-1] in sampling.stop_token_ids:
            break
    scores = [_digest(tokens[:length]) + tokens[length] for length in range(1, len(tokens))]
    split = len(spec.prompt)
    return tokens[split:], scores[split - 1 :], scores[: split - 1]


class FakeBackend:
    """It is its own program."""

    def __init__(self, hybrid, rows, quirk=0, weight_bytes=100):
        self.hybrid, self.rows, self.quirk, self.weight_bytes = hybrid, rows, quirk, weight_bytes
        self.batches = []
        self.seconds = {"linear": 0.0, "paged_attention": 0.0}
        self.cost = lambda rows, pairs: (0.0, 0.0)  # pretended seconds in those two

    def load(self, on_progress):
        pass

    def footprint(self):
        return Footprint(self.weight_bytes, 0, 1, int(self.hybrid))

    def allocate_cache(self, pages, states):
        self.pages = [[None] * PAGE for _ in range(pages)]
        self.states = [None] * states

    def timings(self):
        return self.seconds

    def run(self, batch):
        assert 0 < len(batch.tokens) <= self.rows
        self.batches.append(batch)
        tokens, starts = batch.tokens.tolist(), batch.row_starts.tolist()
        rows, users, writers, pairs = [], {}, {}, 0
        for index, computed in enumerate(batch.computed.tolist()):
            own = range(starts[index], starts[index + 1])
            table = batch.pages[index, : -(-(computed + len(own)) // PAGE)].tolist()
            assert min(table) >= 0 and len(set(table)) == len(table)
            context = [token for page in table for token in self.pages[page]][:computed]
            used = [("page", page) for page in table]
            if self.hybrid:
                slot = batch.state_in[index]
                assert (self.states[slot] if slot >= 0 else []) == context
                used.append(("state", slot))
            for row in own:
                page = table[len(context) // PAGE]
                self.pages[page][len(context) % PAGE] = tokens[row]
                writers["page", page] = index
                context.append(tokens[row])
                rows.append((context, len(context)))
                pairs += len(context)
                if self.hybrid and (slot := batch.state_out[row]) >= 0:
                    self.states[slot] = context.copy()
                    writers["state", slot] = index
                    used.append(("state", slot))
            for place in used:
                users.setdefault(place, set()).add(index)
        assert all(users[place] == {index} for place, index in writers.items())
        self.contexts = [rows[row][0][: rows[row][1]] for row in batch.outputs]
        for name, seconds in zip(self.seconds, self.cost(len(tokens), pairs), strict=True):
            self.seconds[name] += seconds

    def sample(self, draws):
        return [self._sample(self.contexts[draw.row], draw) for draw in draws]

    def _sample(self, context, draw):
        if POISON in context:
            return Drawn(NON_FINITE, 0, 0, [], [])
        token = draw.forced
        if token < 0:
            token = _next_token(context, draw.uniform if draw.temperature else 0, self.quirk)
        return Drawn(token, _digest(context) + token, 1, [], [])


def fake_loop(pages=64, states=0, progress=None, **options):
    """The real loop, scheduler, cache and sampler over the fake model. Also returns the latter."""
    config = EngineConfig(model="fake", block_size=PAGE, **{"speculative": None, **options})
    rows, context = config.max_num_batched_tokens, pages * PAGE
    backends = [FakeBackend(bool(states), rows)]
    if config.speculative and config.speculative.method == "draft_model":
        backends.append(FakeBackend(bool(states), rows, quirk=1, weight_bytes=1))
    model = SimpleNamespace(vocab_size=VOCABULARY, vision=None)
    recordings = [Recording(model, context, backend, backend, None) for backend in backends]
    settled = Settled(isa="fake", threads=1, max_model_len=context, pages=pages, states=states)
    return load(Plan(config, None, recordings, context, None, None, settled), progress), backends[0]
