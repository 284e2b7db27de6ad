"""Where a call, the reasoning and the answer end, whatever text they hold."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.templates import ChatModel, call, chat_model, tool
from tests.unit.test_replies import (
    EVERY_FORMAT,
    ONE_OF_EACH,
    TOOLS,
    calls_of,
    most_calls,
    parsed,
    unknown_format,
)
from triton_lm.api.errors import RequestError

LS = '<tool_call>\n{"name": "ls", "arguments": {}}\n</tool_call>'


def written(model, *calls):
    """The calls as the template writes them, after any reasoning."""
    answer = {"content": "", "reasoning_content": "Hm.", "tool_calls": list(calls)}
    return model.written(answer, TOOLS)


def markup_of(name):
    """Texts with the format's markup: each tag alone, the call's ending, and a whole example."""
    model = chat_model(name)
    spelling = model.processor.markup.tool_format.spelling
    example = written(model, call("ls", a="1", b="2"))
    example = example[example.rindex(spelling.opener) :]
    texts = [spelling.opener, spelling.after, "}" + spelling.after, example]
    texts += re.findall(r"</[^<>]+>|<[|\w]+>|\[[A-Z_]+\]", example)
    if name == "gemma4":  # nothing tells this quote from the one that ends the string
        texts = [text.replace('<|"|>', '"') for text in texts]
    return sorted(set(filter(None, texts)))


@pytest.mark.parametrize("name", ONE_OF_EACH)
@settings(max_examples=40)
@given(st.data())
def test_an_argument_that_holds_the_formats_markup_is_whole(name, data):
    model = chat_model(name)
    pieces = data.draw(st.lists(st.sampled_from([*markup_of(name), '"', "'", "\\"]), max_size=4))
    text = data.draw(st.sampled_from([" and ", "\nand\n"])).join(["See", *pieces, "here."])
    calls = [call("write_file", text=text, path="a"), call("ls")][: most_calls(name)]
    reply = written(model, *calls)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(reply)), max_size=30)))
    cut_up = [reply[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    expected = ("", [tuple(made["function"].values()) for made in calls])
    processed = model.process(tools=TOOLS)
    for stream in ([reply], reply, cut_up):
        assert parsed(processed, stream)[1:] == expected


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_each_tag_in_an_argument_is_whole_as_tokens_too(name):
    model = chat_model(name)
    processed = model.process(tools=TOOLS)
    for text in markup_of(name):
        output = model.read(processed, written(model, call("write_file", text=text)))
        assert (output.text, calls_of(output)) == ("", [("write_file", {"text": text})])


def test_a_checkpoints_own_template_also_skips_a_tag_in_a_string():
    tokenizer, tokenizer.response_template = unknown_format()
    model = ChatModel(tokenizer)
    reply = written(model, call("write_file", text="@")).replace("@", "a<|call|>b")
    output = model.read(model.process(tools=TOOLS), reply)
    assert calls_of(output) == [("write_file", {"text": "a<|call|>b"})]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm5"])
def test_an_example_inside_an_argument_that_a_limit_cuts_is_not_called(name):
    model = chat_model(name)
    example = written(model, call("ls", a="1")).split("</think>")[-1]
    reply = written(model, call("write_file", text=f"{example}\n{example}\nEnd"))
    output = model.read(model.process(tools=TOOLS), reply[: reply.index("End")], "length")
    assert (output.tool_calls, output.text.count("<tool_call>")) == ((), 3)


def test_an_opening_tag_alone_is_text_and_an_unclosed_argument_costs_only_its_call():
    model = chat_model("qwen3_coder")
    processed = model.process(tools=TOOLS)
    text = "Begin with <parameter=NAME>."
    output = model.read(
        processed, written(model, call("write_file", text=text, path="a"), call("ls"))
    )
    assert calls_of(output) == [("write_file", {"text": text, "path": "a"}), ("ls", {})]
    broken = written(model, call("write_file", path="a")).replace("</parameter>", "")
    output = model.read(processed, broken + written(model, call("ls", b="1")))
    assert (output.text, calls_of(output)) == (broken, [("ls", {"b": "1"})])


@pytest.mark.parametrize(
    ("stop", "reply", "expected"),
    [
        ("END", "<think>a END b</think>c END d", ("a END b", "c ", 0, "stop")),
        ("\n", "<think>\na\nb\n</think>\n\nc\nd", ("a\nb", "c", 0, "stop")),
        ("ab", "<think>a</think>b", ("a", "b", 0, "length")),
        ("\n", "<think>a</think>b\n", ("a", "b", 0, "stop")),
        ("\n", f"<think>a</think>\n\n{LS}\n{LS}<|im_end|>", ("a", "", 2, "tool_calls")),
        ("\n", LS[:20], ("", LS[:20], 0, "length")),
        ("END", f"a END {LS}", ("", "a ", 0, "stop")),
        ("b<|im_start|>", "<think>b<|im_start|></think>ab<|im_start|>c", ("b", "a", 0, "stop")),
    ],
)
def test_stops_apply_to_the_answer(stop, reply, expected):
    model = chat_model("qwen3")
    processed = model.process(
        tools=TOOLS, stop_words=[stop], stop_token_ids=model.encode("<|im_end|>")
    )
    output = model.read(processed, reply, "length")
    assert (output.reasoning, output.text, len(output.tool_calls), output.finish_reason) == expected


def test_stops_cover_reasoning_that_is_not_set_apart():
    model = chat_model("qwen3")
    processed = model.process(return_reasoning=False, stop_words=["END"])
    assert model.read(processed, "<think>a END b</think>c").text == "<think>a "


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_6", "glm5", "glm4moe", "mistral_medium_3_5", "gemma4"]
)
def test_a_call_in_reasoning_counts_only_if_the_model_ends_without_closing_it(name):
    model = chat_model(name)
    markup, processed = model.processor.markup, model.process(tools=TOOLS)
    calls = written(model, call("write_file", path="a"), call("ls"))
    calls = calls[calls.index(markup.tool_format.spelling.opener) :].strip()
    start = "" if processed.text.reply.prefix else markup.reasoning.open
    reply = f"{start}Hm.\n{calls}"
    called = [("write_file", {"path": "a"}), ("ls", {})]
    for cut in (lambda text: [text], list):
        assert parsed(processed, cut(reply)) == ("Hm.", "", called)
        assert parsed(processed, cut(reply), by_model=False) == (f"Hm.\n{calls}", "", [])
        for answer in ("", "No."):
            mused = reply + markup.reasoning.close + answer
            assert parsed(processed, cut(mused)) == (f"Hm.\n{calls}", answer, [])
    assert model.read(processed, reply).finish_reason == "tool_calls"


def test_unclosed_reasoning_keeps_what_is_no_call():
    model = chat_model("qwen3")
    output = model.read(model.process(tools=TOOLS), f"<think>Use <tool_call> tags.\n{LS}Done.")
    assert (output.reasoning, output.text) == ("Use <tool_call> tags.\nDone.", "")
    assert calls_of(output) == [("ls", {})]


def test_an_answer_keeps_its_indent_and_the_white_space_that_its_guide_asks_for():
    model = chat_model("qwen3")
    assert model.read(model.process(), "<think>a</think>\n\n    pass").text == "    pass"
    processed = model.process(guided_decoding_guide_type="regex", guided_decoding_guide=" [a-z]")
    for gap in ("", "\n\n"):
        assert model.read(processed, f"<think>a</think>{gap} b").text == " b"


TEXT, NUMBER = {"type": "string"}, {"type": "number"}


@pytest.mark.parametrize(
    ("options", "text", "value"),
    [
        ([TEXT], "40", "40"),
        ([TEXT, NUMBER], "40", 40),
        *(([TEXT, NUMBER], text, text) for text in ("1.10", "1e3", "0x10", "1_000", "007", "+1")),
        ([TEXT, NUMBER | {"minimum": 100}], "40", "40"),
        ([{"enum": ["40", 50]}], "40", "40"),
        ([{"const": "auto"}, NUMBER], "1.10", 1.1),
        ([TEXT | {"pattern": "^a"}, NUMBER], "1.10", 1.1),
        ([TEXT, {"type": "null"}], "None", None),
    ],
)
def test_an_unquoted_argument_fits_its_schema_and_keeps_its_spelling(options, text, value):
    model = chat_model("qwen3_coder")
    processed = model.process(tools=[tool("f", properties={"a": {"anyOf": options}})])
    assert calls_of(model.read(processed, written(model, call("f", a=text)))) == [
        ("f", {"a": value})
    ]


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("qwen3", {"enable_thinkng": False}),
        ("qwen3", {"documents": [{"text": "a"}]}),
        ("deepseek_r1_distill", {"enable_thinking": False}),
        ("smollm2", {"enable_thinking": True}),
    ],
)
def test_a_variable_that_would_have_no_effect_is_refused(name, variables):
    unread = next(iter(variables))
    with pytest.raises(RequestError, match=f"chat_template_kwargs: .* does not read '{unread}'"):
        chat_model(name).process(chat_template_kwargs=variables)


@pytest.mark.parametrize(("name", "reasons"), [("smollm2", False), ("deepseek_r1_distill", True)])
def test_the_thinking_switch_may_ask_for_what_is_so_anyway(name, reasons):
    model = chat_model(name)
    processed = model.process(chat_template_kwargs={"enable_thinking": reasons})
    assert processed.engine.prompt == model.process().engine.prompt
