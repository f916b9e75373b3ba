"""Prints a reply as it is written, from asyncio.

python examples/async_stream.py [MODEL]
"""

import asyncio
import sys

from selfright import AsyncEngineArgs, AsyncLLM, SamplingParams
from selfright.sampling_params import RequestOutputKind


async def main(model):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=model))
    params = SamplingParams(temperature=0, max_tokens=12, output_kind=RequestOutputKind.DELTA)
    try:
        async for output in engine.generate("The capital of France is", params, "request-1"):
            print(output.outputs[0].text, end="", flush=True)
        print()
    finally:
        engine.shutdown()


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"))
