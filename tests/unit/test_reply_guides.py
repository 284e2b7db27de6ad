"""Whatever a guide lets a model write is read back as an answer or calls that fit their schemas."""

import enum
import json
import random
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from tests.support.templates import call, chat_model, tool
from tests.unit.test_replies import EVERY_FORMAT, ONE_OF_EACH, calls_of, most_calls
from triton_lm.api.errors import RequestError


class Unit(enum.Enum):
    celsius = "c"
    fahrenheit = "f"


class Place(pydantic.BaseModel, extra="forbid"):
    zip: Annotated[int, pydantic.Field(ge=0, le=99)]


class Weather(pydantic.BaseModel, extra="forbid"):
    days: Annotated[int, pydantic.Field(ge=1, le=9)] = 1
    city: Annotated[str, pydantic.Field(min_length=1, max_length=8)]
    code: Annotated[str, pydantic.Field(pattern=r"^[A-C]{2}/[0-9]$")] = "AA/1"
    unit: Unit | None = None
    place: Place | None = None
    exact: bool


SCHEMAS = {"get": {"type": "object", "additionalProperties": False}}
SCHEMAS["get_weather"] = Weather.model_json_schema()
TOOLS = [tool(name, **schema) for name, schema in SCHEMAS.items()]
STRICT = [tool(name, True, **schema) for name, schema in SCHEMAS.items()]
CASES = pytest.mark.parametrize("markup_is_tokens", [True, False], ids=["tokens", "text"])


def allowed(guide):
    return np.unpackbits(guide.mask(), bitorder="little").nonzero()[0].tolist()


def accepts(model, processed, reply):
    """Whether the guide lets a model write this reply, token by token, and then end."""
    guide = processed.engine.guide.copy()
    ids = model.encode(reply)
    return guide._matcher.try_consume_tokens(ids) == len(ids) and processed.text.end_id in allowed(
        guide
    )


def ramble(model, processed, seed, start=""):
    """The output of a model that picks any allowed token, and soon leaves its reasoning."""
    rng, guide, ids = random.Random(seed), processed.engine.guide.copy(), model.encode(start)
    for token in ids:
        guide.advance(token)
    while not ids or ids[-1] != processed.text.end_id:
        assert len(ids) < 3000
        options = allowed(guide)
        ids.append(
            processed.text.end_id
            if processed.text.end_id in options and seed % 2
            else rng.choice(options)
        )
        guide.advance(None if ids[-1] == processed.text.end_id else ids[-1])
    return model.read(processed, ids)


def past_reasoning(model, processed):
    """A reply's start that closes its reasoning, if it can have any."""
    if channels := model.processor.markup.tool_format.channels:
        return f"{channels.reasoning}Hm.{channels.end}{channels.start}"
    tags = model.processor.markup.reasoning
    if not tags or model.tokenizer.decode(processed.engine.prompt).endswith(tags.close):
        return ""
    return (
        ("" if processed.text.reply.prefix else model.processor.markup.reasoning_start)
        + "Hm."
        + tags.close
    )


@CASES
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_required_call_fits_its_schema(name, markup_is_tokens):
    model, seen = chat_model(name, markup_is_tokens), set()
    processed = model.process(tools=TOOLS, tool_choice="required")
    for seed in range(24):
        output = ramble(model, processed, seed, past_reasoning(model, processed))
        assert (output.text, output.finish_reason) == ("", "tool_calls")
        for called, arguments in calls_of(output):
            jsonschema.Draft202012Validator(SCHEMAS[called]).validate(arguments)
            seen |= {called, *arguments}
    assert seen >= {*SCHEMAS, "city", "exact", "days"}


@pytest.mark.parametrize(
    ("name", "markup_is_tokens"),
    [*((name, True) for name in EVERY_FORMAT), *((name, False) for name in ONE_OF_EACH)],
)
def test_a_guide_allows_the_templates_own_text_and_no_other_arguments(name, markup_is_tokens):
    model = chat_model(name, markup_is_tokens)
    good, bad = call("get_weather", city="Rome", exact=True), call("get_weather", city="Rome")

    def reply(*calls, content=""):
        answer = {"content": content, "reasoning_content": "Hm."}
        answer |= {"tool_calls": list(calls)} if calls else {}
        # Some templates spell it as Python does, and a guide has JSON's spelling.
        return model.written(answer, TOOLS).replace("True", "true")

    auto = model.process(tools=STRICT)
    required = model.process(tools=TOOLS, tool_choice="required")
    single = model.process(tools=TOOLS, parallel_tool_calls=False)
    named = model.process(tools=TOOLS, tool_choice=tool("get"))

    def verdicts(text):
        text = re.sub(r', "id": "\w+"', "", text)  # the server makes the ids
        return [accepts(model, processed, text) for processed in (auto, required, single, named)]

    assert verdicts(reply(good)) == [True, True, True, False]
    assert verdicts(reply(call("get"))) == [True, True, True, True]
    assert verdicts(reply(bad)) == verdicts(reply(call("put"))) == [False] * 4
    assert verdicts(reply(content="No <b>call</b>.")) == [True, False, True, False]
    if most_calls(name) > 1:
        assert verdicts(reply(call("get"), call("get"))) == [True, True, False, False]
    if name in ("qwen3_thinking_2507", "nemotron_3_nano", "mistral_medium_3_5"):
        assert verdicts(reply(good, content="One moment."))[:2] == [True, False]


@CASES
@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "mistral_medium_3_5"])
@pytest.mark.parametrize(
    ("kind", "guide", "answer"),
    [
        ("json_schema", json.dumps(Place.model_json_schema()), '{"zip": 7}'),
        ("regex", "yes|no", "yes"),
        ("ebnf_grammar", 'root ::= "yes" | "no"', "no"),
        ("ebnf_grammar", 'start: "yes" | "no"', "no"),
    ],
)
def test_a_guide_holds_the_answer_and_not_the_reasoning(
    name, markup_is_tokens, kind, guide, answer
):
    model = chat_model(name, markup_is_tokens)
    asked = {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
    processed = model.process(**asked)
    thought = past_reasoning(model, processed)
    assert accepts(model, processed, thought + answer)
    assert not any(accepts(model, processed, each) for each in (thought[:-3], thought + "maybe"))
    assert accepts(model, processed, answer) == (
        name != "qwen3_6"
    )  # whose template opens the block
    output = ramble(model, processed, 1, thought)
    assert output.reasoning == "Hm."
    assert accepts(model, model.process(**asked, return_reasoning=False), output.text)


def test_tools_beside_a_schema_allow_a_call_or_that_answer():
    model = chat_model("qwen2_5")
    processed = model.process(tools=TOOLS, guided_decoding_guide_type="json")
    assert accepts(model, processed, model.written({"tool_calls": [call("get")]}, TOOLS))
    assert (accepts(model, processed, '{"a": 1}'), accepts(model, processed, "Hi")) == (True, False)


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    tricks: Annotated[set[Literal["sit"]], pydantic.Field(max_length=1)]


class Household(pydantic.BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    heat: dict[Unit, bool]
    id: pydantic.UUID4
    home: Path
    photo: Annotated[bytes, pydantic.Field(max_length=40)]
    format: Literal["path"] = "path"


def test_pydantics_schemas_guide_to_values_that_pydantic_accepts():
    model, schema = chat_model("smollm2"), Household.model_json_schema()
    schema["properties"]["home"]["maxLength"] = schema["properties"]["photo"]["maxLength"] = 5
    processed = model.process(
        guided_decoding_guide_type="json_schema", guided_decoding_guide=json.dumps(schema)
    )
    values = [Household.model_validate_json(ramble(model, processed, s).text) for s in range(20)]
    assert {type(each.pet) for each in values} == {Cat, Dog}
    assert {unit for each in values for unit in each.heat} == set(Unit)


def test_only_a_strict_tool_is_refused_for_a_keyword_that_no_grammar_enforces():
    model, schema = chat_model("qwen2_5"), {"type": "object", "not": {"required": ["a"]}}
    assert model.process(tools=[tool("f", **schema)], tool_choice="required").engine.guide
    with pytest.raises(RequestError, match=r"tools: .*not"):
        model.process(tools=[tool("f", True, **schema)])


def writes(model, processed, **arguments):
    """Whether the guide allows the template's call of `f`, with a mask at each step."""
    answer = {"content": "", "reasoning_content": "Hm.", "tool_calls": [call("f", **arguments)]}
    guide = processed.engine.guide.copy()
    for token in model.encode(model.written(answer, TOOLS)):
        if not guide._matcher.validate_tokens([token]):
            return False
        guide.mask()
        guide.advance(token)
    return processed.text.end_id in allowed(guide)


EMAIL = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$"}  # as zod writes one


@CASES
@pytest.mark.parametrize("name", ["qwen3_coder", "glm5", "lfm2_2_5_v4", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": {"type": "string", "maxLength": 500}}}, {"a": "It's\n"}, {"b": ""}),
        (
            {"allOf": [{"properties": {"b": {"const": 1}}}, {"required": ["b", "a"]}]},
            {"b": 1, "a": "x"},
            {},
        ),
        (
            {"properties": {"a": {"allOf": [{"type": "string"}, {"minLength": 2}]}}},
            {"a": "xy"},
            {"a": "x"},
        ),
        (
            {
                "properties": {
                    "a": {"anyOf": [{"const": 1}]},
                    "b": {"$ref": "#/properties/a/anyOf/0"},
                }
            },
            {"b": 1},
            {"b": 2},
        ),
    ],
    ids=["long string", "allOf objects", "allOf string", "reference into a list"],
)
def test_arguments_outside_json_follow_their_schema(name, markup_is_tokens, schema, good, bad):
    model = chat_model(name, markup_is_tokens)
    processed = model.process(tools=[tool("f", True, **schema)], tool_choice="required")
    assert (writes(model, processed, **good), writes(model, processed, **bad)) == (True, False)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder"])
def test_a_pattern_with_a_look_ahead_is_left_out_unless_the_tool_is_strict(name):
    model = chat_model(name)
    processed = model.process(tools=[tool("f", properties={"a": EMAIL})], tool_choice="required")
    assert writes(model, processed, a="a@b")
    with pytest.raises(RequestError, match="tools: "):
        model.process(tools=[tool("f", True, properties={"a": EMAIL})])


@pytest.mark.parametrize(
    ("name", "schema", "message"),
    [
        ("qwen3_coder", {"minProperties": 1}, "a strict tool cannot use 'minProperties'"),
        ("gemma4", {"properties": {"-i": {}}}, "cannot write the argument '-i'"),
        (
            "qwen3_coder",
            {
                "properties": {f"a{i}": {"$ref": "#/$defs/A", "maximum": i} for i in range(500)},
                "$defs": {"A": {"enum": list(range(2000))}},
            },
            "their grammar is larger than the limit of 1048576 bytes",
        ),
    ],
    ids=["keyword", "key", "size"],
)
def test_what_a_format_cannot_guide_is_refused(name, schema, message):
    with pytest.raises(RequestError, match=f"tools: .*{message}"):
        chat_model(name).process(tools=[tool("f", True, **schema)])


@pytest.mark.parametrize("start", ['{"type": "function", "name"', '{ "name"', 'a{}; {"name"'])
def test_free_text_under_a_guide_is_never_read_as_a_call(start):
    model, reply = chat_model("llama3_1"), start + ': "put", "parameters": {}}'
    processed = model.process(tools=STRICT)
    assert not (accepts(model, processed, reply) and model.read(processed, reply).tool_calls)


def test_a_guide_that_has_failed_is_compiled_afresh():
    model, asked = chat_model("smollm2"), {"guided_decoding_guide_type": "json"}
    first = model.process(**asked).engine.guide
    assert model.process(**asked).engine.guide is first
    with pytest.raises(RequestError, match="failed while decoding"):
        first.copy().advance(model.encode("a")[0])
    assert model.process(**asked).engine.guide is not first
