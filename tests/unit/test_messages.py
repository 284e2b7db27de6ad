"""Anthropic's Messages API below the server: bodies as requests, and outputs as events."""

import json

import pytest

from tests.unit.test_text import follow, processor_for
from triton_lm.api.errors import RequestError, unavailable
from triton_lm.api.output import Output, ToolCall, Update
from triton_lm.gateway.errors import Refusal
from triton_lm.gateway.protocols.anthropic.bodies import MessageBody

HELLO = {"role": "user", "content": "Hello"}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {"é": 1}}
CALLING = {"role": "assistant", "content": [USE]}
IMAGE = {"type": "image", "source": {"type": "base64", "data": ""}}
PDF = IMAGE | {"type": "document"}


def read(**values):
    return MessageBody.read({"max_tokens": 32000, "messages": [HELLO]} | values)


def request_of(**values):
    return read(**values).ask().requests[0]


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(*blocks, **more):
    return {"type": "tool_result", "tool_use_id": "a", "content": list(blocks), **more}


def tool(name, **more):
    return {"name": name, "input_schema": {"type": "object"}, **more}


def test_blocks_become_a_chat():
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    request = request_of(
        system=[text("x-anthropic-billing-header: cch=1;"), text("One."), text("Two.")],
        messages=[
            user(text("A"), text("B")),
            HELLO,
            {"role": "system", "content": "Three."},
            {"role": "assistant", "content": [thought, text("So"), USE, text(".")]},
            user(text("Next"), result(text("No"), text("file"), is_error=True)),
            {"role": "assistant", "content": ""},
        ],
        metadata={"user_id": "me"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"é": 1}'}}
    assert request.messages == (
        {"role": "system", "content": "One.\n\nTwo."},
        {"role": "user", "content": "A\n\nB\n\nHello"},
        {"role": "system", "content": "Three."},
        {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "Error: No\n\nfile", "tool_call_id": "a", "name": "f"},
        {"role": "user", "content": "Next"},
    )
    assert not request.continue_final_message


def test_messages_load_add_and_remove_tools():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    def offered(*messages):
        tools = [tool("f"), tool("g", defer_loading=True), tool("h", defer_loading=True)]
        request = request_of(tools=tools, messages=[HELLO, *messages])
        return "".join(each["function"]["name"] for each in request.tools)

    assert offered() == "f"
    assert offered(CALLING, user(result({"type": "tool_reference", "tool_name": "h"}))) == "fh"
    assert offered(change("tool_addition", type="tool_reference", name="g")) == "fg"
    assert offered(change("tool_addition", type="tool_definition", definition=tool("i"))) == "fi"
    assert offered(change("tool_removal", type="tool_reference", name="f")) == ""


@pytest.mark.parametrize(
    ("thinking", "effort", "expected"),
    [
        (None, None, "none"),
        (None, "low", "low"),
        ({"type": "disabled"}, "high", "none"),
        ({"type": "adaptive"}, None, "high"),
        ({"type": "adaptive", "display": "omitted"}, "max", "max"),
        ({"type": "enabled", "budget_tokens": 1024}, None, "low"),
        ({"type": "enabled", "budget_tokens": 31999}, None, "high"),
    ],
)
def test_thinking_sets_the_effort(thinking, effort, expected):
    request = request_of(thinking=thinking, output_config={"effort": effort})
    assert request.reasoning_effort == expected


def test_a_system_message_changes_the_effort():
    change = {"role": "system", "output_config": {"effort": "low"}}
    request = request_of(messages=[HELLO, change], output_config={"effort": "high"})
    assert (request.reasoning_effort, request.messages) == ("low", (HELLO,))


def test_any_tool_and_a_format_are_guides():
    form = {"type": "json_schema", "schema": {"type": "integer"}}
    request = request_of(
        tools=[tool("f")], tool_choice={"type": "any"}, output_config={"format": form}
    )
    assert (request.must_call, json.loads(request.guided_decoding_guide)) == (True, form["schema"])


@pytest.mark.parametrize(
    ("values", "field", "words"),
    [
        ({"messages": [user(PDF)]}, "messages[0].content[0].type", "'document'"),
        ({"messages": [user(result(PDF))]}, "messages[0].content[0].content[0].type", "'document'"),
        ({"system": [IMAGE]}, "system[0].type", "'image'"),
        ({"messages": [user(USE)]}, "messages[0].content[0].type", "'tool_use'"),
        ({"messages": [user(result(is_eror=True))]}, "messages[0].content[0].is_eror", "is_error"),
        ({"messages": [user({"type": "text"})]}, "messages[0].content[0].text", "is required"),
        ({"messages": [user(result())]}, "messages", "no earlier tool_use has the id 'a'"),
        ({"messages": [HELLO, CALLING]}, "messages", "send its tool_result"),
        ({"messages": []}, "messages", "at least one"),
        ({"tools": [{"type": "web_search_20250305"}]}, "tools[0].type", "web_search_20250305"),
        ({"tools": [tool("f"), tool("f")]}, "tools", "two are named 'f'"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name", "is required"),
        ({"context_management": {"edits": [{"type": "a"}]}}, "context_management.edits", "only"),
        ({"mcp_servers": [{}]}, "mcp_servers", "is not supported"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences", "the limit is 64"),
        ({"max_tokens": None}, "max_tokens", "is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_field(values, field, words):
    with pytest.raises(RequestError, match=words) as refusal:
        request_of(**values)
    assert refusal.value.field == field


def data_of(events):
    return [json.loads(line[6:]) for line in events.splitlines() if line.startswith("data: ")]


def test_a_call_in_pieces_is_one_block_though_text_arrives_with_its_end():
    body = read(stream=True)
    reply = body.reply(body.ask(), "m")
    begun = Output(1, call_parts=(ToolCall("a", "f", '{"x"'),))
    ended = Output(1, text="And", call_parts=(ToolCall("a", "f", ": 1}"), ToolCall("b", "f", "{")))
    ended.tool_calls = (ToolCall("a", "f", '{"x": 1}'),)
    events = data_of("".join(reply.events(Update([[output]], False)) for output in (begun, ended)))
    assert [(event["index"], *event["delta"].values()) for event in events if "delta" in event] == [
        (0, "input_json_delta", '{"x"'),
        (0, "input_json_delta", ": 1}"),
        (1, "text_delta", "And"),
        (2, "input_json_delta", "{"),
    ]
    assert reply.keep_alive() == 'event: ping\ndata: {"type": "ping"}\n\n'
    (failure,) = data_of(reply.last_event(Refusal.of(unavailable("down"))))
    error = {"type": "overloaded_error", "message": "down"}
    assert failure == {"type": "error", "error": error, "request_id": None}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("abcd", "abcd"),
        ("abce", "bc"),
        ("a<|im_start|>b", "a<|im_start|>b"),
        ("a<repo_name>", "<repo_name>"),
        ("a<|im_end|>", ""),
    ],
)
def test_an_output_names_the_stop_that_ended_it(written, expected):
    processor = processor_for("smol")
    stops = ["bc", "abcd", "a<|im_start|>b", "<repo_name>"]
    chunks = follow(processor, processor.prompts.plain(written), stop_words=stops)
    assert (chunks[-1].finish_reason, chunks[-1].stop_word) == ("stop", expected)
