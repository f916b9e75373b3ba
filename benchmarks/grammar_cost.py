"""What decoding under a JSON schema costs, and what compiling a huge one costs other streams."""

from __future__ import annotations

import argparse
import hashlib
import time
from statistics import median
from typing import Any

from benchmarks.engine_overhead import Clocks, start, timed
from benchmarks.options import common_parser, save
from benchmarks.servers import Server
from benchmarks.smooth_streams import describe, waits_during
from benchmarks.subjects import Subject
from benchmarks.workloads import Prompts
from selfright import SamplingParams
from selfright.sampling_params import StructuredOutputsParams

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "sailor", "teacher"]},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "hobbies"],
    "additionalProperties": False,
}
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 50}  # so no reply ends early


def decoding_cost(arguments: argparse.Namespace, precision: str) -> dict[str, float]:
    """Speculation is off: JSON repeats itself, and drafts would hide the cost."""
    prompt = "People, as JSON:"
    rounds: dict[bool, list[Clocks]] = {False: [], True: []}
    with start(arguments, precision, speculative_config="off") as llm:
        for index in range(1 + arguments.rounds):  # the first compiles, and is not counted
            for constrained in (True, False) if index % 2 else (False, True):
                params = SamplingParams(
                    max_tokens=arguments.tokens if index else 1,
                    top_p=0.95,
                    seed=index,
                    ignore_eos=True,
                    structured_outputs=StructuredOutputsParams(_PEOPLE) if constrained else None,
                )
                (output,), clocks = timed(llm, [prompt], params)
                if len(output.outputs[0].token_ids) != params.max_tokens:
                    raise RuntimeError(f"A reply ended early: {output.outputs[0].text!r}")
                rounds[constrained] += [clocks] if index else []
    pairs = list(zip(rounds[True], rounds[False], strict=True))
    cost = median(schema.wall / free.wall - 1 for schema, free in pairs)
    # The kernels' noise is larger than the effect, so it is also shown without them.
    outside = median(
        (schema.wall - schema.kernels - free.wall + free.kernels) / free.wall
        for schema, free in pairs
    )
    print(f"{precision}: a schema costs {cost:+.1%} in all, and {outside:+.1%} outside the kernels")
    return {"cost": cost, "cost_outside_kernels": outside}


def compiling_cost(arguments: argparse.Namespace, precision: str) -> dict[str, Any]:
    values = [hashlib.sha256(b"%d" % index).hexdigest()[:24] for index in range(arguments.values)]
    body = {"prompt": "A", "max_tokens": 2, "structured_outputs": {"json": {"enum": values}}}
    model = Subject.named(arguments.model).path
    text = Prompts(model)
    with Server.selfright(model, precision, arguments.threads) as server:
        server.wait()
        calm = waits_during(server, [text.take(4)], lambda: time.sleep(2))
        busy = waits_during(server, [text.take(4)], lambda: server.post(body).read())
    print(f"{precision}: doing nothing {describe(calm)}")
    print(f"{precision}: an enum of {arguments.values} values {describe(busy)}")
    return {"calm": calm, "compiling": busy}


def main() -> None:
    parser = common_parser(__doc__, ["default"])
    parser.add_argument("--rounds", type=int, default=5, help="with the schema, and without")
    parser.add_argument("--tokens", type=int, default=96, help="in each reply")
    parser.add_argument("--values", type=int, default=20_000, help="in the huge schema's enum")
    arguments = parser.parse_args()
    results = [
        {"precision": name} | decoding_cost(arguments, name) | compiling_cost(arguments, name)
        for name in arguments.precision
    ]
    save({"results": results}, arguments.json)


if __name__ == "__main__":
    main()
