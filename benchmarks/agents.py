"""An agent's loop through the OpenAI SDK, on a model whose chat template has no tools.

It counts the questions that end with an answer within four turns, and those that rightly call a
tool or none. A model wrote the questions. The prompt is tuned on one set; the other only measures.
"""

from __future__ import annotations

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import openai

from benchmarks.options import save
from benchmarks.servers import Server
from selfright.system.host import cpu_budget

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MOST_TURNS = 4
LEAST_ANSWERED, LEAST_UNAIDED = 0.8, 0.7  # shares of all, and of those that need no tool

# Each tool's description, its one parameter, and the result that it always gives.
TOOLS = {
    "get_weather": (
        "Get the current weather in a city.",
        ("city", "The city's name"),
        {"temperature_c": 14, "sky": "rain"},
    ),
    "get_order_status": (
        "Look up the status of an order.",
        ("order_id", "The order's number"),
        {"status": "shipped", "arrives": "Friday"},
    ),
}
# By the tool that they need. A set is offered the tools that it names.
QUESTIONS: dict[str, dict[str | None, list[str]]] = {
    "tuning": {
        "get_weather": [
            "What's the weather in Paris?",
            "Do I need an umbrella in Bergen today?",
            "How hot is it in Cairo right now?",
            "Is it snowing in Denver?",
            "What is the temperature in Madrid at the moment?",
            "Tell me the current weather in Nairobi.",
            "Should I wear a coat in Toronto today?",
            "Is the sun out in Sydney?",
            "I'm landing in Seoul soon. What's it like outside there?",
            "weather lisbon",
        ],
        "get_order_status": [
            "Where is my order 48213?",
            "Has order 7730 shipped yet?",
            "When will order A-1952 arrive?",
            "Please check on order number 60021 for me.",
        ],
        None: [
            "Who wrote Hamlet?",
            "What is the capital of Australia?",
            "What is 12 times 12?",
            "Why does it rain?",
            "Translate 'good morning' into French.",
            "Who discovered penicillin?",
            "What is the largest planet?",
            "How many legs does a spider have?",
            "What is 15 plus 27?",
            "Give me a synonym for 'happy'.",
            "In which country is Kyoto?",
            "Hello, how are you?",
            "At what temperature does water boil?",
            "What does HTML stand for?",
            "Put these in alphabetical order: pear, apple, mango.",
        ],
    },
    "held-out": {
        "get_weather": [
            "What's the weather like in Oslo?",
            "Is it raining in Dublin at the moment?",
            "How cold is it in Helsinki today?",
            "Can I go for a run in Lima now without getting wet?",
            "current conditions in Bangkok, please",
        ],
        "get_order_status": [
            "What is the status of order 90417?",
            "I'm still waiting for order B-3306. Where is it?",
            "Did you send my order 5128?",
            "Track order 22871.",
            "Will order 13059 be here by the weekend?",
        ],
        None: [
            "Who composed The Four Seasons?",
            "What is the longest river in Africa?",
            "What is 9 times 7?",
            "How do you say 'thank you' in German?",
            "What is the opposite of 'ancient'?",
            "Good evening!",
            "What is the chemical symbol for gold?",
            "Which season is the coldest in Canada?",
            "Name a programming language that begins with P.",
            "How many days are there in a leap year?",
        ],
    },
}


@dataclass
class Outcome:
    question: str
    needs: str | None
    calls: list[str] = field(default_factory=list)
    answer: str | None = None  # only of a reply that the model itself ended


def described(name: str) -> Any:
    description, (parameter, meaning), _ = TOOLS[name]
    properties = {parameter: {"type": "string", "description": meaning}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def converse(client: openai.OpenAI, model: str, tools: list[Any], outcome: Outcome) -> None:
    messages: list[Any] = [{"role": "user", "content": outcome.question}]
    for _ in range(MOST_TURNS):
        [choice] = client.chat.completions.create(
            model=model, messages=messages, tools=tools, temperature=0, max_tokens=100
        ).choices
        if not choice.message.tool_calls:
            text = choice.message.content or ""
            if choice.finish_reason == "stop" and text.strip() and "<tool_" not in text:
                outcome.answer = text
            return
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            assert call.type == "function"
            name = call.function.name
            outcome.calls.append(name)
            result = TOOLS[name][2] if name in TOOLS else {"error": "There is no such tool."}
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)}
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", choices=QUESTIONS, default="held-out")
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    parser.add_argument("--base-url", help="of a running server, such as http://localhost:8000/v1")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    questions = QUESTIONS[options.questions]
    tools = [described(name) for name in questions if name]
    outcomes = [Outcome(text, name) for name, texts in questions.items() for text in texts]
    with ExitStack() as stack:
        url = options.base_url
        if url is None:
            flags = ("--max-model-len", "2048")
            server = Server.selfright(Path(options.model), "default", cpu_budget().value, *flags)
            stack.enter_context(server).wait()
            url = f"http://127.0.0.1:{server.port}/v1"
        client = stack.enter_context(openai.OpenAI(base_url=url, api_key="unused", max_retries=0))
        model = client.models.list().data[0].id
        # Or each question would compute the prompt that they all begin with.
        greeting: list[Any] = [{"role": "user", "content": "Hi"}]
        client.chat.completions.create(model=model, messages=greeting, tools=tools, max_tokens=1)
        with ThreadPoolExecutor(len(outcomes)) as pool:
            running = {pool.submit(converse, client, model, tools, o): o for o in outcomes}
            for ended in as_completed(running):
                ended.result()
                outcome = running[ended]
                print(f"{outcome.question}\n    {outcome.calls} {outcome.answer!r}", flush=True)
    plain = [outcome for outcome in outcomes if outcome.needs is None]
    answered = sum(outcome.answer is not None for outcome in outcomes)
    unaided = sum(not outcome.calls for outcome in plain)
    aided = sum(outcome.needs in outcome.calls for outcome in outcomes)
    print(f"Answered within {MOST_TURNS} turns: {answered} of {len(outcomes)}")
    print(f"Needed no tool, and called none: {unaided} of {len(plain)}")
    print(f"Needed a tool, and called it: {aided} of {len(outcomes) - len(plain)}")
    save({"outcomes": list(map(asdict, outcomes))}, options.json)
    sys.exit(answered < LEAST_ANSWERED * len(outcomes) or unaided < LEAST_UNAIDED * len(plain))


if __name__ == "__main__":
    main()
