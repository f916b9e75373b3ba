"""Agent libraries, as their users call them. Only the environment points them at our server.

The model is small, so wherever a test depends on the reply's form, the client demands that form.
"""

import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel

ABOUT_PARIS = "Paris is a city in France. Which city is this, and where?"


class Place(BaseModel):
    country: Literal["France", "Peru"]


class City(BaseModel):
    """Its schema has $defs and anyOf."""

    name: Literal["Paris", "Lima"]
    place: Place | None


@pytest.fixture
def fresh_client():
    """openai-agents would otherwise share one between event loops."""
    from agents import set_default_openai_client
    from openai import AsyncOpenAI

    set_default_openai_client(AsyncOpenAI(), use_for_tracing=False)


def test_openai_agents_calls_a_tool_and_replays_its_own_output(fresh_client):
    from agents import Agent, ModelSettings, Runner, function_tool

    calls = []

    @function_tool(is_enabled=lambda *_: not calls)  # or the model would call it for ever
    def weather() -> str:
        """Today's weather."""
        calls.append("weather")
        return "Sunny"

    settings = ModelSettings(
        temperature=0, tool_choice="required", parallel_tool_calls=False, max_tokens=200
    )
    agent = Agent("forecaster", model="model", tools=[weather], model_settings=settings)
    result = Runner.run_sync(agent, "Is it sunny today? Answer in one word.")
    assert calls == ["weather"] and len(result.raw_responses) == 2


def test_openai_agents_continues_a_stored_response_and_streams_typed_output(fresh_client):
    from agents import Agent, ModelSettings, Runner

    settings = ModelSettings(temperature=0, max_tokens=200)

    async def converse():
        plain = Agent("plain", model="model", model_settings=settings)
        first = await Runner.run(plain, "What is the capital of France? Answer in one word.")
        typed = Agent("typed", model="model", model_settings=settings, output_type=City)
        second = Runner.run_streamed(typed, "Again.", previous_response_id=first.last_response_id)
        return first, second, [event async for event in second.stream_events()]

    first, second, events = asyncio.run(converse())
    assert "Paris" in first.final_output
    assert isinstance(second.final_output, City) and len(events) > 3
    assert second.context_wrapper.usage.input_tokens > first.context_wrapper.usage.total_tokens


@pytest.mark.parametrize("responses", [False, True])
def test_langchain_chats_streams_and_counts(responses):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model="model", temperature=0, max_tokens=12, stream_usage=True, use_responses_api=responses
    )
    messages = [("user", "Hello."), ("system", "Be brief."), ("user", "The capital of France?")]
    whole = model.invoke(messages)
    first, *rest = model.stream(messages)
    joined = sum(rest, first)
    assert whole.text and joined.text == whole.text
    assert joined.usage_metadata["input_token_details"]["cache_read"] > 0


@pytest.mark.parametrize("method", ["function_calling", "json_schema"])
def test_langchain_structured_output(method):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="model", temperature=0).with_structured_output(City, method=method)
    assert isinstance(model.invoke(ABOUT_PARIS), City)


def test_langchain_recognises_an_overflow():
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    with pytest.raises(ContextOverflowError):
        ChatOpenAI(model="model").invoke("word " * 3000)


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA", "RESPONSES_TOOLS"])
def test_instructor(mode):
    import instructor
    import openai

    client = instructor.from_openai(openai.OpenAI(), mode=instructor.Mode[mode])
    messages = [{"role": "user", "content": ABOUT_PARIS}]
    city = client.create(
        model="model", messages=messages, response_model=City, temperature=0, max_retries=0
    )
    assert isinstance(city, City)


@pytest.mark.parametrize("api", ["OpenAIChatModel", "OpenAIResponsesModel"])
@pytest.mark.parametrize("native", [False, True])
def test_pydantic_ai(api, native):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models import openai

    agent = Agent(
        getattr(openai, api)("model"),
        output_type=NativeOutput(City) if native else City,
        model_settings={"temperature": 0, "max_tokens": 200},
        retries=0,
    )
    assert isinstance(agent.run_sync(ABOUT_PARIS).output, City)
    assert isinstance(agent.run_stream_sync(ABOUT_PARIS).get_output(), City)
