"""Continues a few prompts at once.

python examples/generate.py [MODEL]
"""

import sys

from selfright import LLM, SamplingParams

llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
prompts = ["The capital of France is", "A lifeboat is"]
for output in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=12)):
    print(f"{output.prompt}{output.outputs[0].text}")
