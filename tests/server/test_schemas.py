"""On a real Triton, an answer or a call that breaks its schema is an error, streamed or not."""

import json

import openai
import pytest

from tests.server.test_agents import asking, both_ways, calls_of, chat
from tests.support.agent import WEATHER
from tests.support.templates import tool


def set_of_ones(size):
    ones = {"type": "array", "items": {"const": 1}, "minItems": size, "maxItems": size}
    schema = ones | {"uniqueItems": True}
    return {"type": "json_schema", "json_schema": {"name": "ones", "schema": schema}}


@both_ways
def test_an_answer_that_breaks_its_schema_fails_and_names_the_keyword(client, stream):
    choice = chat(client, stream, messages=asking("Hello"), response_format=set_of_ones(1))
    assert (json.loads(choice.message.content), choice.finish_reason) == ([1], "stop")
    with pytest.raises(openai.APIError, match="breaks the schema's 'uniqueItems'"):
        chat(client, stream, messages=asking("Hello"), response_format=set_of_ones(2))


def test_a_stream_never_closes_a_call_that_breaks_its_schema(client):
    schema = {"properties": {"n": {"const": 3}}, "required": ["n"], "additionalProperties": False}
    tools = [tool("pick", **schema, **{"not": {"required": ["n"]}})]
    asked = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    choices = []
    with pytest.raises(openai.APIError, match="the call of pick breaks the schema's 'not'"):
        for chunk in client.chat.completions.create(
            model="agent", messages=asking("Hello"), stream=True, **asked
        ):
            choices += chunk.choices
    deltas = [delta for choice in choices for delta in choice.delta.tool_calls or ()]
    assert '{"n": 3'.startswith("".join(delta.function.arguments for delta in deltas))
    assert not any(choice.finish_reason for choice in choices)


def test_checked_calls_keep_their_order_in_a_stream(client):
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    choice = chat(client, True, messages=asking("Weather in two cities?"), tools=[strict])
    assert calls_of(choice.message) == [("get_weather", {"city": c}) for c in ("Rome", "Oslo")]
    assert choice.finish_reason == "tool_calls"
