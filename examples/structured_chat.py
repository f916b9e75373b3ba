"""Gets a chat reply that always fits a JSON schema.

python examples/structured_chat.py [MODEL]
"""

import json
import sys

from selfright import LLM, SamplingParams
from selfright.sampling_params import StructuredOutputsParams

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Berlin", "Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}

llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
params = SamplingParams(
    temperature=0, max_tokens=100, structured_outputs=StructuredOutputsParams(json=SCHEMA)
)
[output] = llm.chat([{"role": "user", "content": "What is the capital of France?"}], params)
print(json.loads(output.outputs[0].text))
