"""The Responses API below the server: its tools, its events and its store."""

import json
import re

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.templates import call, chat_model, tool
from tests.unit.test_reply_guides import accepts
from triton_lm.api.errors import RequestError
from triton_lm.api.output import Output, ToolCall, Update
from triton_lm.gateway.errors import Refusal
from triton_lm.gateway.key import Keys
from triton_lm.gateway.protocols.completions import ChatBody
from triton_lm.gateway.protocols.responses import free_text
from triton_lm.gateway.protocols.responses.body import ResponseBody
from triton_lm.gateway.store import MAX_IDLE_HOURS, Record, Store

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
RUN = {"type": "function", "name": "run", "strict": False}
PATCH = {"type": "custom", "name": "patch", "description": "Edit.", "format": GRAMMAR}
SPAWN = {"type": "function", "name": "spawn", "description": "Start one."}
AGENTS = {"type": "namespace", "name": "agents", "description": "Helpers.", "tools": [SPAWN]}
SEARCH = {"type": "web_search", "external_web_access": False}
TOOLS = [RUN, PATCH, AGENTS, SEARCH]


def begin(store=None, key="key", **values):
    """The request that a body becomes, and the writer of its reply."""
    body = ResponseBody.read({"input": "Question?", "tools": TOOLS} | values)
    body.recall(store or Store(), key)
    ask = body.ask()
    return ask.requests[0], body.reply(ask, "model")


def respond(store=None, key="key", output=None, **values):
    _, reply = begin(store, key, **values)
    output = output or Output(5, text="Answer.", reasoning="Hm.", finish_reason="stop")
    response = reply.whole(Update([[output]], final=True))
    Response.model_validate(response)
    return response


def stream(*outputs, reason="tool_calls"):
    """Each update's events, in the SDK's types."""
    _, reply = begin(stream=True)
    updates = [Update([[Output(5, **output)]], final=False) for output in outputs]
    updates.append(Update([[Output(5, finish_reason=reason)]], final=True))
    return [parsed(reply.events(update)) for update in updates]


def parsed(events):
    return [EVENT.validate_json(data) for data in re.findall("^data: (.*)", events, re.M)]


def deltas(updates):
    return ["".join(getattr(event, "delta", "") for event in events) for events in updates]


def pieces_of(name, *pieces, call_id="call_1", is_whole=True):
    outputs = [{"call_parts": (ToolCall(call_id, name, piece),)} for piece in pieces]
    if is_whole:
        outputs[-1]["tool_calls"] = (ToolCall(call_id, name, "".join(pieces)),)
    return outputs


def contents(request):
    return [message["content"] for message in request.messages]


def test_the_model_gets_every_tool_as_a_function_and_the_response_shows_what_is_in_effect():
    request, _ = begin(client_metadata={"turn_id": "1"})
    functions = {each["function"]["name"]: each["function"] for each in request.tools}
    assert list(functions) == ["run", "patch", "agents__spawn"]
    assert functions["agents__spawn"]["description"] == "Helpers.\n\nStart one."
    assert GRAMMAR["definition"] in functions["patch"]["description"]
    assert not request.is_guided
    unenforced = {"description": functions["patch"]["description"], "format": {"type": "text"}}
    assert respond()["tools"] == [RUN, PATCH | unenforced, AGENTS]
    item = {"type": "additional_tools", "role": "developer", "tools": TOOLS}
    assert begin(tools=[], input=[item, {"role": "user", "content": "?"}])[0].tools == request.tools


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_nothink"])
@pytest.mark.parametrize("regex", ["[0-9]+|no", "^[0-9]+$"])
def test_a_guide_holds_a_custom_tool_to_its_regex(name, regex):
    form = {"type": "grammar", "syntax": "regex", "definition": regex}
    request, _ = begin(tools=[PATCH | {"format": form}])
    model = chat_model(name)
    processed = model.process(tools=request.tools)

    def allows(text):
        answer = {"content": "", "tool_calls": [call("patch", input=text)]}
        return accepts(model, processed, model.written(answer, list(request.tools)))

    assert [allows(text) for text in ("42", "42x", "xno")] == [True, False, False]


def allowing(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


def named(each):
    return {"type": each["type"], "name": each["name"]}


@pytest.mark.parametrize(
    ("choice", "names", "must_call"),
    [
        (named(PATCH), ["patch"], True),
        (named(SPAWN), ["agents__spawn"], True),
        (named(SPAWN) | {"namespace": "agents"}, ["agents__spawn"], True),
        (allowing("auto", named(RUN), named(AGENTS), SEARCH), ["run", "agents__spawn"], False),
        (allowing("required", PATCH), ["patch"], True),
        (allowing("auto", SEARCH), [], False),
    ],
)
def test_a_tool_choice_guides_to_its_tools(choice, names, must_call):
    request, _ = begin(tool_choice=choice)
    assert [each["function"]["name"] for each in request.guided_tools] == names
    assert (request.must_call, len(request.tools)) == (must_call, 3)
    assert respond(tool_choice=choice)["tool_choice"]["type"] == choice["type"]


@pytest.mark.parametrize(("mode", "allows_text"), [("auto", True), ("required", False)])
def test_a_chats_allowed_tools_limit_the_calls_and_leave_the_prompt_as_it_is(mode, allows_text):
    model = chat_model("qwen2_5")
    tools = [tool("a"), tool("b")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[:1]}}
    messages = [{"role": "user", "content": "Question?"}]
    body = ChatBody.read({"messages": messages, "tools": tools, "tool_choice": choice})
    processed = model.process(**body.ask().requests[0].changed())

    def allows(**answer):
        return accepts(model, processed, model.written({"content": ""} | answer, tools))

    assert allows(tool_calls=[call("a"), call("a")])
    assert not allows(tool_calls=[call("b")])
    assert allows(content="No call.") == allows_text
    assert processed.text.prompt == model.process(tools=tools).text.prompt


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"tool_choice": {"type": "web_search"}}, "tool_choice: .* no hosted tools"),
        ({"tool_choice": allowing("required", SEARCH)}, "tool_choice: .* no hosted tools"),
        ({"tool_choice": "required", "tools": [SEARCH]}, "tool_choice: .* no hosted tools"),
        ({"tool_choice": allowing("required")}, "tool_choice: .* allows no tool"),
        ({"tool_choice": allowing("auto", named(RUN)), "tools": []}, "tool_choice: .* not in"),
        ({"tool_choice": named(AGENTS), "tools": [RUN]}, "tool_choice: .* no namespace"),
        ({"tool_choice": "any"}, "tool_choice: must be 'auto'"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.name: is required"),
        ({"tools": [{"type": "functoin"}]}, r"tools\[0\].type: must be one of 'function'"),
        ({"tools": [{"name": "run"}]}, r"tools\[0\].type: is required"),
        ({"tools": [RUN | {"stritc": True}]}, r"tools\[0\].stritc: .* nearest known name"),
        ({"tools": [AGENTS | {"tools": [SPAWN] * 129}]}, "tools: .* the limit is 128"),
        ({"tools": [AGENTS, RUN | {"name": "agents__spawn"}]}, "tools: two functions"),
        ({"tools": [RUN | {"output_schema": {"\ud800": 1}}]}, "tools: must be valid UTF-8"),
        ({"tools": [tool("run")]}, r"tools\[0\].function: is not a parameter"),
        ({"include": ["message.output_text.logprobs"]}, "include: must be"),
        ({"input": [{"type": "web_search_call"}]}, r"input\[0\].type: must be one of 'message'"),
        ({"input": ["a"]}, "input: must be"),
    ],
    ids=range(18),
)
def test_what_cannot_be_done_is_refused_by_name(values, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        begin(**values)


def test_arguments_stream_as_they_are_written_under_the_clients_name():
    updates = stream(*pieces_of("agents__spawn", "", '{"a"', ": 1}"))
    assert deltas(updates) == ["", '{"a"', ": 1}", ""]
    done, closed = updates[2][-2:]
    assert (done.arguments, closed.item.status) == ('{"a": 1}', "completed")
    for item in (updates[0][-1].item, closed.item):
        assert (item.namespace, item.name, item.call_id) == ("agents", "spawn", "call_1")


def test_a_custom_call_streams_its_text():
    updates = stream(*pieces_of("patch", '{"inp', 'ut": "a\\', 'nb"', "}"))
    assert deltas(updates) == ["", "a", "\nb", "", ""]
    assert updates[3][0].type == "response.custom_tool_call_input.done"
    (item,) = updates[-1][-1].response.output
    assert (item.type, item.input) == ("custom_tool_call", "a\nb")


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.text('a"\\\n\x00é😀u'), st.booleans(), st.integers(1, 7))
def test_free_text_is_read_wherever_its_pieces_are_cut(text, ensure_ascii, size):
    arguments = json.dumps({"input": text, "other": "x"}, ensure_ascii=ensure_ascii)
    reader = free_text.TextReader()
    read = [reader.read(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    assert "".join(read) == free_text.from_arguments(arguments) == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [('{"patch": "a"}', "a"), ('{"input": 1}', '{"input": 1}'), ('{"input": "\\ud800"}', "?")],
)
def test_a_custom_call_with_odd_arguments_still_reaches_its_tool(arguments, text):
    updates = stream(*pieces_of("patch", arguments))
    assert "".join(deltas(updates)) == updates[-1][-1].response.output[0].input == text


def test_a_call_that_is_cut_short_is_incomplete_and_cannot_run():
    updates = stream(
        *pieces_of("run", '{"a', is_whole=False),
        *pieces_of("run", "{}", call_id="call_2"),
        *pieces_of("patch", '{"input": "rm -r /', call_id="call_3", is_whole=False),
        reason="length",
    )
    response = updates[-1][-1].response
    assert response.status == "incomplete"
    assert [item.status for item in response.output] == ["incomplete", "completed", "incomplete"]
    assert (response.output[0].arguments, response.output[2].input) == ('{"a', "")
    events = [event for events in updates for event in events]
    assert [
        e.output_index for e in events if e.type.endswith(("arguments.done", "input.done"))
    ] == [1]
    answer = {"type": "function_call_output", "call_id": "call_2", "output": "done"}
    request, _ = begin(input=[*(item.to_dict() for item in response.output), answer])
    assert [each["id"] for each in request.messages[0]["tool_calls"]] == ["call_2"]


def test_the_end_of_a_call_comes_before_the_text_beside_it():
    first, last = pieces_of("run", "{", "}")
    response = stream(first, last | {"text": "Done."})[-1][-1].response
    assert [(item.type, item.status) for item in response.output] == [
        ("function_call", "completed"),
        ("message", "completed"),
    ]


def test_usage_adds_up_the_cached_tokens():
    updates = stream({"num_cached_tokens": 4}, {"text": "a"}, reason="stop")
    assert updates[-1][-1].response.usage.input_tokens_details.cached_tokens == 4


def test_a_keep_alive_is_an_event_and_can_open_the_stream():
    _, reply = begin(stream=True)
    events = parsed(reply.keep_alive() + reply.events(Update([[Output(5)]], final=False)))
    events += parsed(reply.keep_alive())
    assert [event.type for event in events] == ["response.created", *["response.in_progress"] * 2]


def test_calls_go_back_to_the_model_as_it_wrote_them():
    store = Store()
    calls = (ToolCall("a", "patch", '{"input": "é"}'), ToolCall("b", "agents__spawn", "{}"))
    first = respond(store, output=Output(5, reasoning="Hm.", tool_calls=calls))
    results = [
        {"type": "custom_tool_call_output", "call_id": "a", "output": "one"},
        {"type": "function_call_output", "call_id": "b", "output": "two"},
    ]
    question = {"role": "user", "content": "Question?"}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    del references[0]["type"]  # the SDK lets it be left out
    for values in (
        {"input": [question, *first["output"], *results]},
        {"input": [question, *references, *results]},
        {"input": results, "previous_response_id": first["id"]},
    ):
        request, _ = begin(store, **values)
        assert contents(request) == ["Question?", "", "one", "two"]
        assert request.messages[1]["reasoning_content"] == "Hm."
        assert request.messages[1]["tool_calls"] == [each.as_openai() for each in calls]


def test_a_chain_keeps_its_items_but_not_its_instructions_and_outlives_its_start():
    store = Store()
    first = respond(store, input="One.", instructions="Old.")
    second = respond(store, input="Two.", previous_response_id=first["id"])
    store.delete("key", first["id"], "response_id")
    values = {"input": "Three.", "instructions": "New.", "previous_response_id": second["id"]}
    request, _ = begin(store, **values)
    assert contents(request) == ["New.", "One.", "Answer.", "Two.", "Answer.", "Three."]
    assert "reasoning_content" in request.messages[2]
    request, _ = begin(store, **values, reasoning={"context": "current_turn"})
    assert not any("reasoning_content" in message for message in request.messages)


def assert_gone(store, response, key="key"):
    reference = {"type": "item_reference", "id": response["output"][0]["id"]}
    for field, value in (("previous_response_id", response["id"]), ("input", [reference])):
        with pytest.raises(Refusal) as refusal:
            begin(store, key, **{field: value})
        assert (refusal.value.status, refusal.value.error["param"]) == (404, field)
        assert "is not in the store" in refusal.value.error["message"]


def test_a_response_is_kept_only_for_its_key_and_only_if_asked():
    store = Store()
    kept = respond(store)
    assert_gone(store, kept, key="another")
    with pytest.raises(Refusal):
        store.delete("another", kept["id"], "response_id")
    assert json.loads(store.get("key", kept["id"], "response_id").response) == kept
    store.delete("key", kept["id"], "response_id")
    assert_gone(store, kept)
    body = ResponseBody.read({"input": "a", "store": False})
    body.recall(store, "key")
    unkept = body.reply(body.ask(), "model").whole(Update([[Output(5)]], final=True))
    assert (kept["store"], unkept["store"]) == (True, False)
    assert_gone(store, unkept)


def test_a_key_is_the_same_in_either_header_and_a_spare_one_shares_nothing():
    identify = Keys().identify
    assert identify({"authorization": "Bearer a"}) == identify({"x-api-key": "a"})
    keys = {identify({"authorization": "Bearer none", "x-api-key": key}) for key in "ab"}
    assert len(keys) == 2


def test_a_response_leaves_when_it_has_been_unused_for_too_long():
    hours = 0
    store = Store(clock=lambda: hours * 3600)
    used, unused = respond(store), respond(store)
    hours = MAX_IDLE_HOURS
    store.get_item("key", used["output"][0]["id"], "input")
    hours += 1
    assert_gone(store, unused)
    assert contents(begin(store, previous_response_id=used["id"])[0])[1] == "Answer."


def test_the_least_recently_used_response_leaves_a_full_store():
    store = Store(max_bytes=250_000)
    used, unused = (respond(store, input="a" * 100_000) for _ in range(2))
    store.get("key", used["id"], "response_id")
    newest = respond(store, input="a" * 100_000)
    assert_gone(store, unused)
    for response in (used, newest):
        assert json.loads(store.get("key", response["id"], "response_id").response) == response


def test_a_key_that_floods_the_store_evicts_only_its_own_responses():
    store = Store(max_bytes=250_000)
    modest = respond(store, input="a" * 50_000)
    flood = [respond(store, "greedy", input="a" * 60_000) for _ in range(6)]
    assert store.get("key", modest["id"], "response_id")
    assert store.get("greedy", flood[-1]["id"], "response_id")
    with pytest.raises(Refusal):
        store.get("greedy", flood[0]["id"], "response_id")


def test_references_cannot_multiply_past_the_limit_of_a_body():
    store = Store()
    store.put("key", "resp_1", Record(b"{}", b"[]", {"msg_1": b" " * (1 << 20)}))
    with pytest.raises(RequestError, match=r"^input: builds on \d+ stored bytes; the limit is"):
        begin(store, input=[{"type": "item_reference", "id": "msg_1"}] * 9)
