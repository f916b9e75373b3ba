"""A stream that goes on when its connection breaks. It needs `pip install openai` and a server.

selfright serve HuggingFaceTB/SmolLM2-360M-Instruct
python examples/resume_stream.py [URL]

Kill the server while it writes, and start it again.
"""

import sys
import time

import openai

url = sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8000"
client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
request = {
    "model": client.models.list().data[0].id,
    "messages": [{"role": "user", "content": "Tell a story about a lifeboat."}],
    "max_tokens": 300,
}

headers = {}
for _ in range(60):
    try:
        for chunk in client.chat.completions.create(**request, stream=True, extra_headers=headers):
            print(chunk.choices[0].delta.content or "", end="", flush=True)
            headers["Last-Event-ID"] = chunk.event_id
        break
    except openai.APIConnectionError:
        time.sleep(1)
else:
    sys.exit("The server did not come back.")
print()
