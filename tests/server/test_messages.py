"""Anthropic's Messages API on a real Triton, through the real SDK."""

import itertools
import secrets

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from transformers import AutoTokenizer

from tests.server.test_agents import asking, both_ways
from tests.support.agent import WEATHER
from tests.support.reference import SMOL
from tests.support.server import post

SMOL_NAME = "smollm2-135m-instruct"
TOOL = {"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}
THINKING = {"type": "adaptive"}


@pytest.fixture
def sdk(url):
    with anthropic.Anthropic(base_url=url, api_key="open-sesame", max_retries=0) as client:
        yield client


def create(sdk, stream, messages, **asked):
    """The message, which for a stream is what the SDK builds from its events."""
    asked = {"model": "agent", "max_tokens": 4096, "messages": messages} | asked
    if not stream:
        return Message.model_validate_json(sdk.messages.with_raw_response.create(**asked).read())
    with sdk.messages.stream(**asked) as events:
        return events.get_final_message()


def contents(message):
    keys = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [getattr(block, keys[block.type]) for block in message.content]


@both_ways
def test_a_tool_loop(sdk, stream):
    messages = asking("Weather in Paris?")
    first = create(sdk, stream, messages, tools=[TOOL], thinking=THINKING)
    assert contents(first) == ["Look up Paris.", {"city": "Paris"}]
    assert (first.stop_reason, first.content[1].name) == ("tool_use", "get_weather")
    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": "sunny"}
    messages += [{"role": "assistant", "content": first.content}, *asking([result])]
    second = create(sdk, stream, messages, tools=[TOOL], thinking=THINKING)
    assert (second.stop_reason, contents(second)) == ("end_turn", ["Tell them.", "It is sunny."])


def test_the_sdks_tool_runner_goes_on_without_its_thread(sdk):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """Tell a city's weather."""
        return {"Paris": "sunny"}[city]

    asked = {"model": "agent", "max_tokens": 100, "thinking": THINKING, "tools": [get_weather]}
    runner = sdk.beta.messages.tool_runner(messages=asking("Weather in Paris?"), **asked)
    assert runner.until_done().content[-1].text == "It is sunny."


def test_events_fit_the_sdks_types_and_each_block_ends_before_the_next(sdk):
    asked = {"model": "agent", "max_tokens": 100, "thinking": THINKING, "tools": [TOOL]}
    stream = sdk.messages.create(messages=asking("Weather in two cities?"), stream=True, **asked)
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    events = [adapter.validate_python(event.to_dict()) for event in stream]
    steps = [(event.type, getattr(event, "index", None)) for event in events]
    blocks = [(f"content_block_{s}", i) for i in range(3) for s in ("start", "delta", "stop")]
    expected = [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert [step for step, _ in itertools.groupby(steps)] == expected


def test_tool_choice(sdk):
    one = {"type": "auto", "disable_parallel_tool_use": True}
    asked = {"tools": [TOOL], "thinking": THINKING}
    single = create(sdk, False, asking("Weather in two cities?"), tool_choice=one, **asked)
    assert contents(single) == ["Look up two.", {"city": "Rome"}]
    schema = {"properties": {"n": {"enum": [3]}}, "required": ["n"], "additionalProperties": False}
    asked["tools"].append({"name": "pick", "input_schema": schema})
    named = {"type": "tool", "name": "pick"}
    forced = create(sdk, True, asking("Hello"), tool_choice=named, **asked)
    assert contents(forced) == ["Greet them.", {"n": 3}]


@both_ways
def test_thinking_a_prefill_and_each_ending(sdk, stream):
    def answer(messages=(), **asked):
        message = create(sdk, stream, [*asking("Hello"), *messages], **asked)
        return contents(message), message.stop_reason, message.stop_sequence

    assert answer() == (["Hi!"], "end_turn", None)
    assert answer([{"role": "assistant", "content": "Hi"}]) == (["!"], "end_turn", None)
    assert answer(max_tokens=1) == (["Hi"], "max_tokens", None)
    stopped = answer(thinking=THINKING, stop_sequences=["them", "!", " there"])
    assert stopped == (["Greet them.", "Hi"], "stop_sequence", " there")


@both_ways
def test_usage_counts_the_prompt_and_what_the_cache_has_spared(sdk, stream):
    system = f"{secrets.token_hex(8)} You are brief, and you answer in plain words."
    chat = [{"role": "system", "content": system}, *asking("Hello")]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    size = len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
    asked = {"model": SMOL_NAME, "messages": chat[1:]}
    assert sdk.messages.count_tokens(system=system, **asked).input_tokens == size
    for request, cached in enumerate([0, (size - 1) // 16 * 16]):
        billing = f"x-anthropic-billing-header: cch={request};"
        blocks = [{"type": "text", "text": text} for text in (billing, system)]
        usage = create(sdk, stream, system=blocks, max_tokens=2, **asked).usage
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (size - cached, cached)
        assert usage.output_tokens == 2


def test_a_prompt_at_the_end_of_the_context_and_past_it(sdk):
    def question(length):
        return asking("~" * length + "\nHello")  # each ~ is a token

    asked = {"model": "agent", "thinking": THINKING}
    room = 2048 - sdk.messages.count_tokens(messages=question(1), **asked).input_tokens
    cut = create(sdk, False, question(room - 1), **asked)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("model_context_window_exceeded", 2)
    words = "prompt is too long: 2048 tokens > 2047 maximum"
    with pytest.raises(anthropic.BadRequestError, match=words):
        create(sdk, True, question(room + 1), **asked)


@pytest.mark.parametrize(
    ("path", "headers", "status", "kind"),
    [
        ("", {}, 401, "authentication_error"),
        ("/count_tokens", {"x-api-key": "sesame"}, 401, "authentication_error"),
        ("?beta=true", {"x-api-key": "open-sesame"}, 400, "invalid_request_error"),
        ("/batches", {"x-api-key": "open-sesame"}, 404, "not_found_error"),
    ],
)
def test_errors_have_anthropics_form(url, path, headers, status, kind):
    got, body = post(f"{url}/v1/messages{path}", {}, headers)
    assert (got, ErrorResponse.model_validate(body).error.type) == (status, kind)
