"""One round of tool use through the Responses API. It needs `pip install openai` and a server.

selfright serve HuggingFaceTB/SmolLM2-360M-Instruct
python examples/openai_tools.py [URL]
"""

import json
import sys

from openai import OpenAI

TIDES = {"Brest": "06:12", "Dover": "10:47"}
TOOL = {
    "type": "function",
    "name": "high_tide",
    "description": "The time of the next high tide in a port",
    "parameters": {
        "type": "object",
        "properties": {"port": {"enum": list(TIDES)}},
        "required": ["port"],
        "additionalProperties": False,
    },
}

url = sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="unused")
usual = {"model": client.models.list().data[0].id, "tools": [TOOL], "temperature": 0}

asked = client.responses.create(
    input="Look up the high tide for the port of Dover.",
    tool_choice="required",
    parallel_tool_calls=False,
    **usual,
)
call = asked.output[-1]
result = TIDES[json.loads(call.arguments)["port"]]
print(f"{call.name}({call.arguments}) -> {result}")

answer = client.responses.create(
    previous_response_id=asked.id,
    input=[{"type": "function_call_output", "call_id": call.call_id, "output": result}],
    tool_choice="none",
    max_output_tokens=30,
    **usual,
)
print(answer.output_text)
