"""The longest wait for a token, over HTTP, while another client's large image is encoded."""

from __future__ import annotations

import base64
import io
import json
import math
import time

import PIL.Image

from benchmarks.options import common_parser, save
from benchmarks.servers import Server
from benchmarks.smooth_streams import describe, waits_during
from benchmarks.workloads import Prompts
from selfright.weights.hub.resolution import resolve


def picture_url(megapixels: float) -> str:
    side, file = math.isqrt(int(megapixels * 1e6)), io.BytesIO()
    PIL.Image.effect_noise((side, side), 64).convert("RGB").save(file, "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def ask(server: Server, words: str, url: str) -> float:
    """The words come first, so that the prefix cache spares no other question its image."""
    parts = [{"type": "text", "text": words}, {"type": "image_url", "image_url": {"url": url}}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
    began = time.perf_counter()
    if (status := server.status("/v1/chat/completions", json.dumps(body))) != 200:
        raise server.failure(f"answered HTTP {status}")
    return time.perf_counter() - began


def main() -> None:
    parser = common_parser(__doc__, ["default"])
    parser.set_defaults(model="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--streams", type=int, default=4, help="that are already decoding")
    parser.add_argument("--megapixels", type=float, default=4)
    arguments = parser.parse_args()
    model, url = resolve(arguments.model), picture_url(arguments.megapixels)
    text, results = Prompts(model), []
    for precision in arguments.precision:
        with Server.selfright(model, precision, arguments.threads) as server:
            server.wait()
            short = [text.take(4) for _ in range(arguments.streams)]
            waits = waits_during(server, short, lambda: ask(server, "What is this?", url))
            again = ask(server, "Look again.", url)
        print(f"{precision}: the image {describe(waits)}. Sent again, it took {again:.1f} s")
        results.append({"precision": precision, **waits, "seconds_again": again})
    save({"results": results}, arguments.json)


if __name__ == "__main__":
    main()
