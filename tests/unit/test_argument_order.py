"""A guided call may have its arguments in any order, each once, with all the required ones."""

import json
import random
from itertools import permutations, product

import jsonschema
import pydantic
import pytest

from tests.support.templates import chat_model, tool
from tests.unit.test_replies import ONE_OF_EACH, calls_of
from tests.unit.test_reply_guides import Household, accepts, allowed, past_reasoning, ramble
from triton_lm.api.errors import RequestError
from triton_lm.text.validation import validate

INTEGER = {"type": "integer"}


def spelled(model, processed, arguments):
    """A call of `f` with these pairs of a name and a value's JSON. A template might sort them."""
    spelling = model.processor.markup.tool_format.spelling
    if pairs := spelling.pairs:
        written = pairs.separator.join(
            pairs.before_key + key + pairs.after_key + value + pairs.after_value
            for key, value in arguments
        )
    else:
        written = "{" + ", ".join(f'"{key}": {value}' for key, value in arguments) + "}"
    head = spelling.opener + spelling.before + "f" + spelling.middle
    return past_reasoning(model, processed) + head + written + spelling.after


def prepared(name, strict=True, **schema):
    model = chat_model(name)
    tools = [tool("f", strict, **schema)]
    return model, model.process(tools=tools, tool_choice="required", parallel_tool_calls=False)


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("required", ["", "b", "abc"])
def test_every_order_is_allowed_and_nothing_is_repeated_or_missing(name, required):
    model, processed = prepared(
        name, properties=dict.fromkeys("abc", INTEGER), required=[*required]
    )
    for keys in (keys for count in range(4) for keys in product("abc", repeat=count)):
        arguments = {key: ord(key) for key in keys}
        reply = spelled(model, processed, [(key, str(ord(key))) for key in keys])
        is_right = len(arguments) == len(keys) and arguments.keys() >= set(required)
        assert accepts(model, processed, reply) == is_right, keys
        if is_right:
            assert calls_of(model.read(processed, reply)) == [("f", arguments)]


class Node(pydantic.BaseModel, extra="forbid"):
    x: int = 0
    y: int
    children: list["Node"] = []
    named: dict[str, "Node"] | None = None
    free: "Node | dict[str, bool]" = {}


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "lfm2_2_5_v4"])
@pytest.mark.parametrize(
    "around",
    [
        '{"children": [{"y": 1}, %s], "y": 1}',
        '{"y": 1, "named": {"k": %s}}',
        '{"free": %s, "y": 1}',
    ],
)
def test_so_it_is_in_nested_objects(name, around):
    schema = Node.model_json_schema()
    model, processed = prepared(name, properties={"a": {"$ref": schema.pop("$ref")}}, **schema)

    def allows(inner):
        return accepts(model, processed, spelled(model, processed, [("a", around % inner)]))

    assert allows('{"y": 1, "x": 2}')
    assert allows('{"x": 2, "y": 1}')
    assert allows('{"x": true}') == ("free" in around)
    assert not allows('{"x": 2}')
    assert not allows('{"y": 1, "x": 2, "y": 1}')


def test_undeclared_arguments_come_after_the_required_ones():
    model, processed = prepared("qwen2_5", properties=dict.fromkeys("ab", INTEGER), required=["b"])
    for keys in permutations("abz"):
        reply = spelled(model, processed, [(key, "1") for key in keys])
        assert accepts(model, processed, reply) == (keys.index("b") < keys.index("z"))
    assert not accepts(
        model, processed, spelled(model, processed, [("b", "1"), (r"\u0061", "true")])
    )


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder"])
@pytest.mark.parametrize("count", [64, 65])
def test_above_64_arguments_the_schemas_order_holds(name, count):
    keys = [f"a{i}" for i in range(count)]
    model, processed = prepared(name, properties=dict.fromkeys(keys, INTEGER), required=keys[1:])
    forwards = [(key, "1") for key in keys]
    assert accepts(model, processed, spelled(model, processed, forwards))
    assert not accepts(model, processed, spelled(model, processed, forwards[:-1]))
    guide = processed.engine.guide.copy()
    ids = model.encode(spelled(model, processed, forwards[::-1]))
    assert (guide._matcher.validate_tokens(ids) == len(ids)) == (count == 64)
    for token in ids if count == 64 else ():
        assert token in allowed(guide) or len(allowed(guide)) == 1  # text that is forced
        guide.advance(token)


def test_an_answer_keeps_its_schemas_order():
    """Clients put a field for the reasoning before the one for the result, and rely on that."""
    model, schema = chat_model("qwen2_5"), {"properties": dict.fromkeys("ab", INTEGER)}
    processed = model.process(
        guided_decoding_guide_type="json_schema", guided_decoding_guide=json.dumps(schema)
    )
    assert accepts(model, processed, '{"a": 1, "b": 2}')
    assert not accepts(model, processed, '{"b": 2, "a": 1}')


def test_a_reference_that_is_no_path_is_followed_and_one_to_nowhere_is_refused():
    definitions = {"$defs": {"n": {"$anchor": "number", **INTEGER}}}
    model, processed = prepared("qwen2_5", properties={"a": {"$ref": "#number"}}, **definitions)
    assert accepts(model, processed, spelled(model, processed, [("a", "1")]))
    assert not accepts(model, processed, spelled(model, processed, [("a", "{}")]))
    with pytest.raises(RequestError, match=r"^tools: "):
        prepared("qwen2_5", properties={"a": {"$ref": "#/$defs/missing"}})


def test_pydantics_schemas_guide_a_strict_call():
    schema = Household.model_json_schema()
    schema["properties"]["home"]["maxLength"] = schema["properties"]["photo"]["maxLength"] = 5
    model, processed = prepared("qwen2_5", **schema)
    for seed in range(6):
        (written,) = ramble(model, processed, seed).tool_calls
        Household.model_validate_json(written.arguments)
        validate(written.arguments, schema, "tools", "it")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder"])
def test_parts_that_set_the_same_keyword_all_count(name):
    parts = [{"properties": {"a": INTEGER | {"minimum": low}}} for low in (5, 1)]
    model, processed = prepared(name, allOf=parts, properties={"b": {"enum": []}})
    assert accepts(model, processed, spelled(model, processed, [("a", "5")]))
    assert not accepts(model, processed, spelled(model, processed, [("a", "4")]))


def random_schema(rng, depth):
    kind = rng.choice(["object", "object", "array", "anyOf", "allOf", "leaf"]) if depth else "leaf"
    if kind == "leaf":
        low = rng.randrange(2)
        bounded = {"type": rng.choice(["integer", ["integer", "null"]]), "minimum": low}
        return rng.choice([bounded | {"maximum": low + 1}, {"enum": [low, 2, None]}])
    if kind == "array":
        counts = {"minItems": rng.randrange(2), "maxItems": rng.randrange(1, 4)}
        return {"type": "array", "items": random_schema(rng, depth - 1), **counts}
    if kind == "object":
        names = rng.sample("abc", rng.randrange(1, 4))
        return {
            "type": "object",
            "properties": {name: random_schema(rng, depth - 1) for name in names},
            "required": rng.sample(names, rng.randrange(2)),
            "additionalProperties": False,
        }
    first = random_schema(rng, depth - 1)
    if kind == "anyOf":
        return {kind: [first, random_schema(rng, depth - 1)]}
    return {kind: [first, rng.choice([first, {"maximum": 1, "maxItems": 1}, {"minItems": 1}])]}


def test_whatever_the_guide_allows_fits_a_random_schema():
    for seed in range(60):
        schema = {"properties": {"v": random_schema(random.Random(seed), 3)}, "required": ["v"]}
        schema["additionalProperties"] = False
        model, processed = prepared("qwen2_5", **schema)
        for attempt in range(3):
            ((_, arguments),) = calls_of(ramble(model, processed, attempt))
            jsonschema.Draft202012Validator(schema).validate(arguments)
