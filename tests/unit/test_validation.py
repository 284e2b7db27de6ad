"""An answer or a guided call that breaks its schema fails its request, and a right one does not."""

import datetime
import json
import re
import urllib.request

import pytest

from tests.support.templates import call, chat_model, tool
from tests.unit.test_reply_guides import accepts, writes
from triton_lm.api.errors import RequestError
from triton_lm.api.output import Update
from triton_lm.frontend.answers import Answers
from triton_lm.text.schemas import FORMAT_PATTERNS
from triton_lm.text.validation import validate

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
PAIR = {"items": [{"type": "integer"}], "additionalItems": False}


@pytest.mark.parametrize(
    ("schema", "keyword", "good", "bad"),
    [
        ({"uniqueItems": True}, "uniqueItems", [1, True], [{"a": 1}, {"a": 1}]),
        ({"not": {"required": ["a"]}}, "not", {}, {"a": 1}),
        ({"oneOf": [{"minimum": 1}, {"maximum": 5}]}, "oneOf", 7, 3),
        ({"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "pattern", "ab", "b"),
        ({"pattern": r"^(?!\.)[a-z.]+$"}, "pattern", "a.", ".a"),
        ({"pattern": r"^\p{L}+$"}, "pattern", "é青", "é\n"),
        ({"pattern": r"^[^\w]\d\u{41}[$]$"}, "pattern", "é1A$", "é٣A$"),
        ({"multipleOf": 0.01}, "multipleOf", 0.07, 0.075),
        ({"minimum": 1, "exclusiveMinimum": True}, "exclusiveMinimum", 1.5, 1),
        (PAIR, "items", [1], [1, 2]),
        (PAIR | DRAFT_7, "type", [1], ["1"]),
        ({"dependencies": {"a": ["b"]}}, "dependencies", {"b": 1}, {"a": 1}),
        (
            {"patternProperties": {r"^\p{Lu}": {}}, "additionalProperties": False},
            "additionalProperties",
            {"É": 1},
            {"é": 1},
        ),
        ({"items": {"$ref": "#"}, "multipleOf": 0.01} | DRAFT_7, "multipleOf", [0.07], [0.075]),
        ({"format": "date-time"}, "format", "2024-02-29T00:00:00Z", "2023-02-29T00:00:00Z"),
        ({"format": "email"}, "format", "a@b.c", "a@"),
        ({"format": "uri"}, "format", "a://b/c?d", "b/c"),
        ({"format": "ipv6"}, "format", "::ffff:1.2.3.4", "1.2.3.4"),
        ({"format": "path", "maxLength": 3}, "maxLength", "a b", "a/b/c"),
    ],
)
def test_a_broken_keyword_is_named(schema, keyword, good, bad):
    validate(json.dumps(good), schema, "field", "it")
    with pytest.raises(RequestError, match=f"^field: it breaks the schema's '{keyword}' at"):
        validate(json.dumps(bad), schema, "field", "it")


def test_a_remote_reference_is_not_fetched(monkeypatch):
    fetched = []
    monkeypatch.setattr(urllib.request, "urlopen", fetched.append)
    with pytest.raises(RequestError, match=r"'\$ref' .* is not in the schema"):
        validate("1", {"not": {"$ref": "http://schema.invalid/a"}}, "field", "it")
    assert not fetched


def test_the_pattern_for_dates_is_the_calendar():
    def exists(year, month, day):
        try:
            return bool(datetime.date(year, month, day))
        except ValueError:
            return False

    days = [(year, 2, day) for year in range(10_000) for day in (28, 29)]
    days += [(2024, month, day) for month in range(14) for day in range(33)]
    pattern = re.compile(FORMAT_PATTERNS["date"])
    for day in days:
        assert bool(pattern.search("{:04}-{:02}-{:02}".format(*day))) == exists(*day), day


def answering(schema):
    return {
        "guided_decoding_guide_type": "json_schema",
        "guided_decoding_guide": json.dumps(schema),
    }


@pytest.mark.parametrize("more", [{}, {"pattern": "^2"}])
def test_a_guide_has_february_29_only_in_leap_years(more):
    model = chat_model("qwen2_5")
    processed = model.process(**answering({"type": "string", "format": "date", **more}))
    assert accepts(model, processed, '"2024-02-29"')
    assert not accepts(model, processed, '"2100-02-29"')


def test_a_date_outside_json_is_guided_too():
    model = chat_model("qwen3_coder")
    day = {"type": "string", "format": "date"}
    processed = model.process(tools=[tool("f", properties={"a": day})], tool_choice="required")
    assert writes(model, processed, a="2024-02-29")
    assert not writes(model, processed, a="2023-02-29")


def checked(model, processed, reply, reason="stop"):
    """The finish reason of a reply that passes its checks."""
    output = model.read(processed, reply, reason)
    for check in Answers([processed]).checks(Update([[output]], True)):
        check()
    return output.finish_reason


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "lfm2_2_5_v4"])
@pytest.mark.parametrize("reason", ["stop", "length"])
def test_a_guided_call_is_checked_for_what_its_guide_leaves_out(name, reason):
    model = chat_model(name)
    tools = [tool("f", properties={"a": {"type": "string", "not": {"const": "no"}}})]
    processed = model.process(tools=tools, parallel_tool_calls=False)

    def reply(value):
        return model.written({"content": "", "tool_calls": [call("f", a=value)]}, tools)

    assert checked(model, processed, reply("yes"), reason) in ("tool_calls", "length")
    with pytest.raises(RequestError, match=r"^tools: the call of f breaks .* 'not' at \$\.a"):
        checked(model, processed, reply("no"), reason)


def test_only_the_answer_is_checked_and_only_if_it_claims_to_be_whole():
    model, asked = chat_model("qwen3"), answering({"uniqueItems": True})
    processed = model.process(**asked)
    assert checked(model, processed, "<think>Hm.</think>[1, 2]") == "stop"
    assert checked(model, processed, "[1, 1", "length") == "length"
    echoing = model.process(**asked, return_reasoning=False, exclude_input_in_output=False)
    assert checked(model, echoing, "[1, 2]") == "stop"
    with pytest.raises(RequestError, match="the answer is not whole JSON"):
        checked(model, model.process(**asked, stop_words=[","]), "[1, 2]")


def test_a_required_call_that_a_stop_token_cuts_is_an_error():
    model = chat_model("qwen2_5")
    processed = model.process(
        tools=[tool("f")], tool_choice="required", stop_token_ids=model.encode("{")
    )
    with pytest.raises(RequestError, match=r"^tool_choice: the reply has no whole call"):
        checked(model, processed, model.written({"tool_calls": [call("f")]}, [tool("f")]))


def test_a_check_that_would_never_end_is_stopped():
    """Each definition refers to the next one twice, behind a keyword that the guide leaves out."""
    definitions = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(60)}
    schema = {"not": {"$ref": "#/$defs/0"}, "$defs": definitions | {"60": {}}}
    model, tools = chat_model("qwen2_5"), [tool("f", **schema)]
    processed = model.process(tools=tools, tool_choice="required")
    with pytest.raises(RequestError, match=r"^tools: checking the call of f takes longer than"):
        checked(model, processed, model.written({"tool_calls": [call("f")]}, tools))
