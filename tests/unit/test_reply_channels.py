"""Replies that are a series of messages, as gpt-oss, Muse and Inkling write them."""

import pytest

from tests.support.templates import call, chat_model, tool
from tests.unit.test_replies import TOOLS, calls_of, turns
from tests.unit.test_reply_guides import accepts

NAMES = pytest.mark.parametrize("name", ["gptoss", "muse_spark", "inkling"])
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>One moment.{NEXT}"
LS = '<|channel|>commentary to=functions.ls <|constrain|>json<|message|>{"a": 1}'
YES_OR_NO = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "yes|no"}


@NAMES
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
def test_the_reasoning_and_the_answer_come_apart(name, tools):
    model = chat_model(name)
    reply = model.written({"content": " a < b\n", "reasoning_content": "Hm."}, tools)
    output = model.read(model.process(tools=tools), reply)
    assert (output.reasoning, output.text.strip(), output.finish_reason) == ("Hm.", "a < b", "stop")
    assert output.num_reasoning_tokens


@NAMES
def test_no_markup_reaches_the_answer_wherever_a_limit_cuts_the_reply(name):
    model = chat_model(name)
    processed = model.process(tools=TOOLS)
    for said in ({"content": "Yes."}, {"content": "", "tool_calls": [call("ls", dir="/a")]}):
        ids = model.encode(model.written({"reasoning_content": "Hm.", **said}, TOOLS))
        for end in range(1, len(ids)):
            output = model.read(processed, ids[:end], "length")
            assert "Hm.".startswith(output.reasoning)
            assert not any(word in output.text for word in ("<|", "assistant", "to=", "Hm"))
            assert "Yes.".startswith(output.text) or "tool_calls" in said
            assert calls_of(output) in ([], [("ls", {"dir": "/a"})])


@pytest.mark.parametrize(
    ("reply", "reasoning", "text", "num_calls"),
    [
        (THOUGHT + LS, "Hm.", "", 1),
        (LS.replace(" <|constrain|>", "<|constrain|>"), "", "", 1),
        (LS.replace("commentary", "analysis"), "", "", 1),
        (' to=functions.ls<|channel|>commentary<|message|>{"a": 1}', "", "", 1),
        (THOUGHT + PREAMBLE + LS, "Hm.", "One moment.", 1),
        (THOUGHT + LS[:-2], "Hm.", '{"a": ', 0),
        (THOUGHT * 2 + "<|channel|>final <|constrain|>json<|message|>{}", "Hm.Hm.", "{}", 0),
        ("<|channel|>analysis to=python code<|message|>1 + 1", "1 + 1", "", 0),
        (
            "<|channel|>final<|message|>Use to=functions.ls<|message|>.",
            "",
            "Use to=functions.ls.",
            0,
        ),
        (" No header.", "", " No header.", 0),
    ],
)
def test_harmony_as_the_model_varies_it(reply, reasoning, text, num_calls):
    model = chat_model("gptoss")
    output = model.read(model.process(tools=TOOLS), f"{reply}<|call|>And more.", "length")
    assert (output.reasoning, output.text) == (reasoning, text)
    assert calls_of(output) == [("ls", {"a": 1})] * num_calls
    assert output.finish_reason == ("tool_calls" if num_calls else "stop")


def test_a_call_without_tools_leaves_no_markup():
    model = chat_model("gptoss")
    output = model.read(model.process(), THOUGHT + LS)
    assert (output.reasoning, output.text, output.tool_calls) == ("Hm.", '{"a": 1}', ())


@NAMES
def test_a_guide_holds_only_the_answers_message(name):
    model = chat_model(name)
    processed = model.process(**YES_OR_NO)
    for thought in ({}, {"reasoning_content": "Maybe."}):
        assert accepts(model, processed, model.written({"content": "yes", **thought}))
        assert not accepts(model, processed, model.written({"content": "maybe", **thought}))
    assert not accepts(model, processed, "yes")


def test_harmonys_guide_allows_the_models_own_header_and_a_preamble_only_in_a_free_answer():
    model = chat_model("gptoss")
    tools = [tool("ls", True, properties={"a": {"const": 1}})]
    for asked in ({}, {"tool_choice": "required"}, YES_OR_NO):
        processed = model.process(tools=tools, **asked)
        assert accepts(model, processed, THOUGHT + LS)
        assert not accepts(model, processed, THOUGHT + LS.replace("1", "2"))
        assert accepts(model, processed, THOUGHT + PREAMBLE + LS) == (not asked)


def test_a_function_whose_name_begins_as_a_recipients_does_can_be_called():
    model = chat_model("muse_spark")
    tools = [tool("search", True), tool("users", True)]
    for name in ("search", "users"):
        reply = model.written({"content": "", "tool_calls": [call(name)]}, tools)
        assert accepts(model, model.process(tools=tools), reply)


@pytest.mark.parametrize(
    ("asked", "reply"),
    [
        ({"messages": turns("Why?", "I say "), "continue_final_message": True}, "yes"),
        ({"add_generation_prompt": False}, "<|start|>assistant<|channel|>final<|message|>yes"),
    ],
)
def test_a_reply_begins_where_the_prompt_stops(asked, reply):
    model = chat_model("gptoss")
    processed = model.process(**asked, **YES_OR_NO)
    assert accepts(model, processed, reply)
    assert model.read(processed, reply).text == "yes"


@pytest.mark.parametrize(("content", "analysis"), [(None, "Hm."), ("Wait.", "Hm.\n\nWait.")])
def test_harmonys_history_has_the_reasoning_before_a_call(content, analysis):
    model = chat_model("gptoss")
    calling = {"content": content, "reasoning_content": "Hm.", "tool_calls": [call("ls")]}
    history = [*turns("Go."), {"role": "assistant", **calling}, {"role": "tool", "content": "a"}]
    prompt = model.tokenizer.decode(model.process(history, tools=TOOLS).engine.prompt)
    assert f"<|channel|>analysis<|message|>{analysis}{NEXT} to=functions.ls" in prompt


def test_harmony_lists_a_function_that_has_no_description():
    model = chat_model("gptoss")
    processed = model.process(tools=[{"type": "function", "function": {"name": "ls"}}])
    assert "type ls = () => any;" in model.tokenizer.decode(processed.engine.prompt)
