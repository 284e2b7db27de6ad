"""Every template's calls have a format, and what sets single formats apart."""

import jsonschema
import pytest

from tests.support.templates import FOLDER, ChatModel, call, chat_model, tool
from tests.support.tiny import byte_level_tokenizer
from tests.unit.test_replies import EVERY_FORMAT, ONE_OF_EACH, TOOLS, calls_of, turns
from tests.unit.test_reply_guides import SCHEMAS, STRICT, past_reasoning, ramble, writes
from triton_lm.text.replies.formats import recognize


def test_every_template_of_trl_that_prints_calls_has_a_known_format():
    model, known = ChatModel(byte_level_tokenizer()), {}
    for path in FOLDER.glob("*.jinja"):
        model.tokenizer.chat_template = source = path.read_text("utf-8")
        # A training template prints what its original does.
        if "tool_calls" in source and not path.stem.endswith("_training"):
            calling = model.native({"content": "a", "tool_calls": [call("my_tool", key="a")]})
            sample = model.tokenizer.apply_chat_template(
                [*turns("Go."), calling], TOOLS, tokenize=False
            )
            if "my_tool" in sample:
                known[path.stem] = recognize(sample, "my_tool", "key")
    assert len(known) > 60
    assert [name for name in known if not known[name]] == []


@pytest.mark.parametrize("name", sorted({*EVERY_FORMAT} - {*ONE_OF_EACH}))
def test_a_guided_call_is_read_back_and_fits_its_schema(name):
    model = chat_model(name)
    processed = model.process(tools=STRICT, tool_choice=tool("get_weather"))
    output = ramble(model, processed, 1, past_reasoning(model, processed))
    [(called, arguments)] = calls_of(output)
    assert (output.text, called) == ("", "get_weather")
    jsonschema.validate(arguments, SCHEMAS[called])


def test_a_string_may_hold_the_plain_start_of_the_tag_that_ends_it():
    model = chat_model("deepseekv4_1_flash")  # whose tags are "</", a token, and a name
    schema = {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
    processed = model.process(tools=[tool("f", True, **schema)], tool_choice="required")
    assert writes(model, processed, a="<b>x</b></", b=1)
    assert not writes(model, processed, b="1")


def test_kimis_history_names_each_call_and_its_result_by_function_and_number():
    model, history = chat_model("kimi-k2"), turns("Go.")
    for calls in ([call("ls") | {"id": "x"}, call("write_file") | {"id": "y"}], [call("ls")]):
        history.append({"role": "assistant", "tool_calls": calls})
        history += [
            {"role": "tool", "content": c["id"], "tool_call_id": c["id"]} for c in calls[::-1]
        ]
    prompt = model.tokenizer.decode(model.process(history, tools=TOOLS).engine.prompt)
    for id, result in (("ls:0", "x"), ("write_file:1", "y"), ("ls:2", "a")):
        assert f"<|tool_call_begin|>functions.{id}<" in prompt
        assert f"tool:functions.{id} {result}" in prompt
