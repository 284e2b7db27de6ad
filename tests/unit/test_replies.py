"""Reasoning and tool calls are read as real chat templates write them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.templates import (
    ChatModel,
    call,
    chat_model,
    template,
    tool,
    with_template,
)
from tests.support.tiny import byte_level_tokenizer
from triton_lm.api.errors import RequestError
from triton_lm.api.output import Token, ToolCall
from triton_lm.api.settings import TOOL_FORMATS as FLAG_VALUES
from triton_lm.text.completion import Completion
from triton_lm.text.prompted_tools import DEFAULT_FORMAT
from triton_lm.text.replies.calls import Unreadable
from triton_lm.text.replies.formats import TOOL_FORMATS
from triton_lm.text.replies.parser import Reasoning, ReplyParser

FORMATS = {  # by template
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "qwen3_thinking_2507": "hermes",
    "qwen3_coder": "qwen-xml",
    "qwen3_coder_v2": "qwen-xml",
    "qwen3_6": "qwen-xml",
    "nemotron_3_nano": "qwen-xml",
    "llama3_1": "llama3",
    "llama3_2": "llama3",
    "mistral_medium_3_5": "mistral",
    "mistral-list": "mistral-list",
    "glm4moe": "glm-lines",
    "glm5": "glm",
    "lfm2_2_5_v4": "lfm",
    "gemma4": "gemma4",
    "deepseekv3_v2": "deepseek-v3",
    "deepseekv3_v5": "deepseek-v3.1",
    "deepseek-v3.2": "deepseek-v3.2",
    "deepseek-v4": "deepseek-v4",
    "deepseekv4_1_flash": "deepseek-v4.1",
    "kimi-k2": "kimi-k2",
    "minimax-m1": "minimax-m1",
    "minimax-m2": "minimax-m2",
    "olmo3_instruct": "olmo3",
    "gptoss": "harmony",
    "muse_glimmer": "muse",
    "inkling": "inkling",
}
EVERY_FORMAT = list({kind: name for name, kind in FORMATS.items()}.values())
# For the slow tests. Each later format writes its arguments as one of these does.
ONE_OF_EACH = EVERY_FORMAT[: EVERY_FORMAT.index("gemma4") + 1]
TOOLS = [
    tool(
        "write_file",
        type="object",
        properties={
            "path": {"type": "string"},
            "text": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "mode": {"type": "integer"},
            "force": {"type": "boolean"},
            "tags": {"type": "array", "items": {"type": "string"}},
            "owner": {"$ref": "#/$defs/Owner"},
        },
        **{"$defs": {"Owner": {"type": "object", "properties": {"uid": {"type": "integer"}}}}},
    ),
    tool("ls", type="object", properties={}),
]
ARGUMENTS = {
    "path": "7",
    "text": '  if a < b:\n    print("é 日")\n',
    "mode": 7,
    "force": True,
    "tags": ["a", "b"],
    "owner": {"uid": 0},
}


def calls_of(output):
    return [(each.name, json.loads(each.arguments)) for each in output.tool_calls]


def most_calls(name):
    return 1 if FORMATS[name] in ("llama3", "harmony") else 2


def answer_with_calls(name):
    calls = [call("write_file", **ARGUMENTS), call("ls")][: most_calls(name)]
    return {"content": "", "reasoning_content": "Let me see.", "tool_calls": calls}


def test_the_flag_names_every_format():
    assert ("auto", *TOOL_FORMATS) == FLAG_VALUES
    assert {*FORMATS.values(), DEFAULT_FORMAT} == set(TOOL_FORMATS)  # no template writes that one


@pytest.mark.parametrize("markup_is_tokens", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_the_format_is_found_and_reads_what_its_template_writes(name, markup_is_tokens):
    model, answer = chat_model(name, markup_is_tokens), answer_with_calls(name)
    assert model.processor.markup.tool_format is TOOL_FORMATS[FORMATS[name]]
    reply = model.written(answer, TOOLS)
    output = model.read(model.process(tools=TOOLS), reply)
    expected = [tuple(each["function"].values()) for each in answer["tool_calls"]]
    assert (calls_of(output), output.text, output.finish_reason) == (expected, "", "tool_calls")
    assert output.reasoning == ("Let me see." if "Let me see." in reply else "")
    assert len({each.id for each in output.tool_calls}) == len(expected)


@pytest.mark.parametrize("name", FORMATS)
def test_a_history_with_calls_has_the_ids_that_transformers_gives_for_objects(name):
    model, calling = chat_model(name), call("write_file", path="a")
    as_sent = {**calling, "function": {"name": "write_file", "arguments": '{"path": "a"}'}}

    def history(each, content):
        return [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": content, "tool_calls": [each]},
            {"role": "tool", "content": "Done.", "tool_call_id": each["id"]},
        ]

    question, answer, result = history(calling, "")
    answer = model.native(answer)
    result["tool_call_id"] = answer["tool_calls"][0]["id"]
    expected = model.tokenizer.apply_chat_template(
        [question, answer, result], tools=TOOLS, add_generation_prompt=True
    )
    assert model.process(history(as_sent, None), tools=TOOLS).engine.prompt == expected["input_ids"]


def parsed(processed, pieces, by_model=True):
    parser = ReplyParser(processed.text.reply)
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.finish(by_model)
    parts = [part.text if isinstance(part, Unreadable) else part for part in parts]
    calls = [part for part in parts if isinstance(part, ToolCall)]
    return (
        "".join(part.text for part in parts if isinstance(part, Reasoning)),
        "".join(part for part in parts if isinstance(part, str)),
        [(called.name, json.loads(called.arguments)) for called in calls],
    )


@st.composite
def damaged_replies(draw, name):
    """A real reply with parts removed, repeated and added, and any way of cutting it up."""
    reply = chat_model(name).written(answer_with_calls(name), TOOLS)
    for _ in range(draw(st.integers(0, 3))):
        start, end = (draw(st.integers(0, len(reply))) for _ in range(2))
        added = draw(st.sampled_from(["", " ", "\n" * 20, "Hi", "<", "}", "</think>", "<think>"]))
        reply = reply[:start] + added + reply[end:]
    cuts = sorted(draw(st.sets(st.integers(0, len(reply)), max_size=30)))
    return reply, [reply[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "qwen3", "gptoss"])
@settings(max_examples=60)
@given(st.data())
def test_any_cutting_of_a_reply_parses_as_the_whole_does(name, data):
    reply, pieces = data.draw(damaged_replies(name))
    processed = chat_model(name).process(tools=TOOLS)
    assert parsed(processed, pieces) == parsed(processed, reply) == parsed(processed, [reply])


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "deepseekv3_v2", "kimi-k2", "minimax-m2"])
def test_a_call_that_is_cut_short_anywhere_is_whole_or_comes_back_as_text(name):
    model = chat_model(name)
    answer = {"content": "", "reasoning_content": "Hm.", "tool_calls": [call("ls", dir="/a")]}
    reply, processed = model.written(answer, TOOLS), model.process(tools=TOOLS)
    thought = reply[: reply.rindex(model.processor.markup.tool_format.spelling.opener)]
    for end in range(len(thought), len(reply)):
        _, text, calls = parsed(processed, [reply[:end]])
        written = reply[len(thought) : end].strip()
        assert (text.strip(), calls) in [(written, []), ("", [("ls", {"dir": "/a"})])]


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "ls", "arguments": {"a": }}\n</tool_call>'),
        ("qwen2_5", '<tool_call>\n{"name": "ls", "arguments": [1]}\n</tool_call>'),
        ("qwen2_5", '<tool_call>\n{"name": "ls", "args": {"a": 1}}\n</tool_call>'),
        ("qwen2_5", '<tool_call>\n{"name": "ls", "arguments": {"a": NaN}}\n</tool_call>'),
        ("qwen2_5", '<tool_call>\n{"name": "ls", "arguments": {"a": "\\ud800"}}\n</tool_call>'),
        ("qwen2_5", "<tool_call>" + "[" * 2000),
        ("qwen3_coder", '<tool_call>\n<function=ls>\n{"a": 1}\n</function>\n</tool_call>'),
        (
            "qwen3_coder",
            "<function=ls>\n<parameter=a>\n1\n<parameter=b>\n2\n</parameter></function>",
        ),
        ("llama3_1", '{"name": "Ada", "age": 36}'),
        ("mistral_medium_3_5", "[TOOL_CALLS]ls{}"),
        ("mistral-list", "[TOOL_CALLS][]"),
    ],
)
def test_a_malformed_call_comes_back_as_it_was_written(name, reply):
    model = chat_model(name)
    output = model.read(model.process(tools=TOOLS), reply)
    assert (output.text, output.tool_calls, output.finish_reason) == (reply, (), "stop")


@pytest.mark.parametrize(
    ("name", "reply", "text", "arguments"),
    [
        (
            "qwen2_5",
            'Sure.\n\n<tool_call>{"name":"ls","arguments":{"a":"</tool_call>"}}</tool_call>',
            "Sure.",
            [{"a": "</tool_call>"}],
        ),
        (
            "qwen2_5",
            '<tool_call>\n{oops\n</tool_call>\n<tool_call>\n{"name": "ls"}\n</tool_call>',
            "<tool_call>\n{oops\n</tool_call>\n",
            [{}],
        ),
        ("qwen2_5", '<tool_call>{"name": "ls", "arguments": "{\\"a\\": 1}"}', "", [{"a": 1}]),
        ("qwen3_coder", "<function=ls>\n</function>\n</tool_call>", "", [{}]),
        (
            "llama3_1",
            '<|python_tag|>{"name": "ls", "parameters": {}}; '
            '{"name": "ls", "parameters": {"a": 1}}',
            "",
            [{}, {"a": 1}],
        ),
        (
            "qwen2_5",
            'Use <tool_call> tags.\n<tool_call>\n{"name": "ls"}\n</tool_call>',
            "Use <tool_call> tags.\n",
            [{}],
        ),
        ("qwen3_coder", "<function=ls>\n</function>\n<function=ls>\n</function>", "", [{}, {}]),
        ("llama3_1", '{"name": "ls", "parameters": {}}\n{"name": "l', '\n{"name": "l', [{}]),
        ("mistral_medium_3_5", "[TOOL_CALLS]ls[ARGS]{}\nDone.", "\nDone.", [{}]),
        ("mistral_medium_3_5", "Sure.[TOOL_CALLS]ls[CALL_ID]abc[ARGS]{}", "Sure.", [{}]),
    ],
)
def test_calls_as_models_vary_them(name, reply, text, arguments):
    model = chat_model(name)
    output = model.read(model.process(tools=TOOLS), reply)
    assert (output.text, calls_of(output)) == (text, [("ls", each) for each in arguments])


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


@pytest.mark.parametrize(
    ("name", "asked", "reply", "reasoning", "text"),
    [
        ("qwen3", {}, "<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes."),
        ("qwen3", {}, "<think>\nHm, and", "Hm, and", ""),
        ("qwen3", {}, " Write <think>a</think>.\n", "", " Write <think>a</think>.\n"),
        ("qwen3", {"messages": turns("<think>")}, "Yes.", "", "Yes."),
        ("qwen3", {"reasoning_effort": "none"}, "<think>", "", "<think>"),
        ("qwen3", {"return_reasoning": False}, "<think>a</think>b", "", "<think>a</think>b"),
        ("qwen3", {}, "<tool_call>\n{}\n</tool_call>", "", "<tool_call>\n{}\n</tool_call>"),
        ("qwen3_6", {}, "Hm.\n</think>\n\nYes.", "Hm.", "Yes."),
        ("qwen3_6", {"chat_template_kwargs": {"enable_thinking": False}}, "Yes.", "", "Yes."),
        ("deepseek_r1_distill", {}, "Hm.\n</think>\n\nYes.", "Hm.", "Yes."),
        ("mistral_medium_3_5", {}, "[THINK]Hm.[/THINK]Yes.", "Hm.", "Yes."),
        ("gemma4", {}, "<|channel>thought\nHm.\n<channel|>Yes.", "Hm.", "Yes."),
        (
            "qwen3",
            {"messages": turns("Why?", "It is"), "continue_final_message": True},
            " so.",
            "",
            " so.",
        ),
        (
            "qwen3",
            {"messages": turns("Why?", "<think>\nLet me"), "continue_final_message": True},
            " see.</think>So.",
            " see.",
            "So.",
        ),
        (
            "glm4moe",
            {"messages": turns("Why?", "Hm"), "continue_final_message": True},
            " <think>",
            "",
            " <think>",
        ),
    ],
)
def test_reasoning_comes_apart_wherever_the_prompt_leaves_the_reply(
    name, asked, reply, reasoning, text
):
    model = chat_model(name)
    output = model.read(model.process(**asked), reply)
    assert (output.reasoning, output.text) == (reasoning, text)
    assert bool(output.num_reasoning_tokens) == bool(reasoning)


def test_a_prefill_can_stop_inside_the_reasoning():
    source = "{% for m in messages %}{{ m.content }}</s>{% endfor %}{# </think> #}"
    model = ChatModel(with_template(byte_level_tokenizer(), source))
    processed = model.process(turns("Why?", "<think>First"), continue_final_message=True)
    output = model.read(processed, " this.</think>So.")
    assert model.tokenizer.decode(processed.engine.prompt) == "Why?</s><think>First"
    assert (output.reasoning, output.text) == (" this.", "So.")


def test_beams_that_fork_inside_a_call_are_read_apart():
    model = chat_model("qwen2_5")
    first = Completion(model.process(tools=TOOLS).text, model.processor.vocabulary)
    for token in model.encode('<tool_call>\n{"name": "'):
        first.extend([Token(token)])
    for beam, name in ((first.fork(), "ls"), (first, "write_file")):
        for token in model.encode(f'{name}"}}\n</tool_call></s>'):
            beam.extend([Token(token)])
        assert calls_of(beam.take()) == [(name, {})]


def unknown_format():
    """A tokenizer that writes Harmony with another token, and TRL's response template for that."""
    from trl.chat_template_utils import gptoss_template

    source = template("gptoss").replace("<|message|>", "<|body|>")
    fields = json.dumps(gptoss_template).replace("|message", "|body")
    return with_template(byte_level_tokenizer(), source), json.loads(fields)


def test_a_checkpoints_own_response_template_reads_a_format_that_we_lack():
    tokenizer, response_template = unknown_format()
    with pytest.raises(RequestError, match=r"tools: .* format that is not known; .*--tool-format"):
        ChatModel(tokenizer).process(tools=TOOLS)
    tokenizer.response_template = response_template
    model = ChatModel(tokenizer)
    output = model.read(
        model.process(tools=TOOLS), model.written(answer_with_calls("gptoss"), TOOLS)
    )
    assert (output.reasoning, calls_of(output)) == ("Let me see.", [("write_file", ARGUMENTS)])
    assert model.read(model.process(), model.written({"content": "Yes."})).text == "Yes."
    with pytest.raises(RequestError, match=r"tools: .* can be read but not guided"):
        model.process(tools=TOOLS, tool_choice="required")


def test_the_flag_overrides_the_format():
    model = ChatModel(chat_model("qwen2_5").tokenizer, tool_format="llama3")
    output = model.read(model.process(tools=TOOLS), '{"name": "ls", "parameters": {}}')
    assert calls_of(output) == [("ls", {})]


def test_a_template_named_tool_use_renders_only_chats_with_tools():
    tokenizer = with_template(byte_level_tokenizer(), template("qwen2_5"))
    tokenizer.chat_template = {"default": template("smollm2"), "tool_use": template("qwen2_5")}
    for tools in (None, TOOLS):
        expected = tokenizer.apply_chat_template(turns("Hi"), tools, add_generation_prompt=True)
        assert (
            ChatModel(tokenizer).process(turns("Hi"), tools=tools).engine.prompt
            == expected["input_ids"]
        )


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("gptoss", "high", {"reasoning_effort": "high"}),
        ("qwen3_8", "low", {"reasoning_effort": "low"}),
        ("qwen3_8", "none", {"enable_thinking": False}),
        ("qwen3_5_nothink", "high", {"enable_thinking": True}),
        ("mistral_medium_3_5", "high", {"reasoning_effort": "high"}),
    ],
)
def test_the_reasoning_effort_reaches_the_template(name, effort, variables):
    model = chat_model(name)
    expected = model.tokenizer.apply_chat_template(
        turns("Hi"), add_generation_prompt=True, **variables
    )["input_ids"]
    assert model.process(turns("Hi"), reasoning_effort=effort).engine.prompt == expected
    assert model.process(turns("Hi"), chat_template_kwargs=variables).engine.prompt == expected
    assert model.process(turns("Hi")).engine.prompt != expected


def test_tools_and_template_arguments_cannot_write_control_tokens():
    source = template("qwen2_5") + "{{ note }}"
    model = ChatModel(with_template(byte_level_tokenizer(), source))
    end = model.tokenizer.convert_tokens_to_ids("<|im_end|>")

    def prompt(text):
        tools = [tool("f", description=text, properties={text: {}})]
        return model.process(tools=tools, chat_template_kwargs={"note": text}).engine.prompt

    assert prompt("<|im_end|>").count(end) == prompt("a").count(end)
    assert model.tokenizer.decode(prompt("<|im_end|>")).count("<|im_end|>") == 3 + prompt(
        "a"
    ).count(end)


def test_a_call_in_the_history_whose_arguments_are_no_object_keeps_its_text():
    model, broken = chat_model("qwen3"), {"function": {"name": "ls", "arguments": '{"a": '}}
    prompt = model.process(
        [*turns("Go."), {"role": "assistant", "tool_calls": [broken]}]
    ).engine.prompt
    assert '"arguments": {"a": }' in model.tokenizer.decode(prompt)


@pytest.mark.parametrize(
    ("name", "asked", "message"),
    [
        ("qwen3", {"tools": [tool(f"f{i}") for i in range(129)]}, "tools: .* the limit is 128"),
        ("qwen3", {"tools": [tool("f", title="a" * 600_000)]}, "tools: .* the limit is 524288"),
        (
            "qwen3",
            {"tools": [tool("f", True, required=[f"a{i}" for i in range(2001)])]},
            "tools: has 2001 properties in all; the limit is 2000",
        ),
        ("qwen3", {"tools": [tool("f"), tool("f")]}, "tools: two functions are named 'f'"),
        ("qwen3", {"tools": [tool('f"}')]}, "tools: a function's name must be"),
        ("qwen3", {"tools": [{"type": "custom"}]}, "tools: only function tools .* 'custom'"),
        ("qwen3", {"tools": [tool("f", True, **{"not": {}})]}, "tools: .*Unimplemented keys"),
        ("qwen3", {"tool_choice": "required"}, "tool_choice: .* there are no tools"),
        ("qwen3", {"tools": TOOLS, "tool_choice": tool("f")}, "tool_choice: .* is not in tools"),
        ("qwen3", {"tool_choice": "any"}, "tool_choice: must be auto, none, required or"),
        ("qwen3", {"chat_template_kwargs": {"chat_template": "a"}}, "cannot set 'chat_template'"),
        ("qwen3", {"chat_template_kwargs": {"bos_token": "a"}}, "cannot set 'bos_token'"),
        ("qwen3", {"chat_template": "a"}, "chat_template: is not a known input"),
        (
            "qwen3",
            {"continue_final_message": True, "add_generation_prompt": True},
            "continue_final_message: contradicts add_generation_prompt",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_field_and_the_limit(name, asked, message):
    with pytest.raises(RequestError, match=message):
        chat_model(name).process(**asked)


def test_a_broken_header_ends_where_the_next_message_starts():
    header = "<|start|>assistant to=functions.ls<|channel|>commentary json"
    broken = f"<|channel|>analysis<|message|>Hm.<|end|>{header}</x>Oops.<|end|>"
    processed = chat_model("gptoss").process(tools=TOOLS)
    for damage, calls in (("", [("ls", {})]), ("</x>", [])):
        reply = broken + header + damage + "<|message|>{}"
        assert parsed(processed, reply) == parsed(processed, [reply])
        assert parsed(processed, reply)[2] == calls
