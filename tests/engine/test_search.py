"""Beam search and guided decoding."""

import json
import re
from collections import Counter

import jsonschema
import pytest
from transformers import AutoTokenizer

from tests.engine.test_architectures import DOGE
from tests.support.reference import GPT2, Reference
from tests.support.tiny import save_tiny
from triton_lm.api.errors import RequestError
from triton_lm.api.request import Request
from triton_lm.frontend.engine import complete


def check_beams(engine, expected, cases, eos):
    """Returns the lengths of each case's beams."""
    lengths = []
    requests = [
        Request(
            text_input=prompt,
            max_tokens=14,
            beam_width=width,
            length_penalty=penalty,
            end_id=eos,
            repetition_penalty=repeat,
        )
        for prompt, width, penalty, repeat in cases
    ]
    for (prompt, width, penalty, repeat), row in zip(
        cases, complete(engine, requests), strict=True
    ):
        settings = {
            "length_penalty": penalty,
            "repetition_penalty": repeat,
            "eos_token_id": eos,
            "pad_token_id": eos,
        }
        beams = expected.generate(
            prompt, 14, num_beams=width, num_return_sequences=width, **settings
        )
        trimmed = [beam[: beam.index(eos) + 1] if eos in beam else beam for beam in beams]
        assert [[token.id for token in output.tokens] for output in row] == trimmed
        lengths.append([len(beam) for beam in trimmed])
    assert engine.core.scheduler.cache.blocks.in_use == 0
    return lengths


CASES = [
    ("The best way to learn a language is", 4, 1.0, 1.0),
    ("She opened the door and", 3, 0.0, 1.0),
    ("In 1969, the first person to walk on the surface of the Moon said that", 2, 2.0, 1.0),
    ("My favourite food is", 5, 1.0, 1.3),
]


def test_beams_equal_transformers_wherever_they_end(tmp_path, start_engine):
    checkpoint = save_tiny(tmp_path, "gpt2")
    engine = start_engine(checkpoint)
    expected = Reference(checkpoint)
    searches = check_beams(engine, expected, CASES, eos=2)
    # A random model seldom writes its EOS, so the tokens that it likes take turns as that.
    liked = Counter(token for prompt, *_ in CASES for token in expected.greedy(prompt, 14))
    for eos, _ in liked.most_common(5):
        searches += check_beams(engine, expected, CASES, eos)
    assert any(min(lengths) == 14 for lengths in searches)
    assert any(min(lengths) < max(lengths) == 14 for lengths in searches)
    assert any(max(lengths) < 14 for lengths in searches)


@pytest.mark.parametrize("width", [2, 4])
def test_beams_end_at_stop_strings_as_in_transformers(tiny, start_engine, width):
    engine = start_engine(tiny)
    expected = Reference(tiny)
    prompt = "She opened the door and\n"  # transformers would let a stop begin in the prompt
    search = {"num_beams": width, "num_return_sequences": width}
    unstopped = expected.generate(prompt, 14, **search)
    words = re.findall("[A-Za-z]{3,}", expected.decode(unstopped[0]))
    for stops in ([words[0][:2]], [words[1][1:]], [word[-2:] for word in words]):
        beams = expected.generate(
            prompt, 14, stop_strings=stops, tokenizer=expected.tokenizer, pad_token_id=2, **search
        )
        assert beams != unstopped
        request = Request(text_input=prompt, max_tokens=14, beam_width=width, stop_words=stops)
        (row,) = complete(engine, [request])
        for output, beam in zip(row, beams, strict=True):
            assert [token.id for token in output.tokens] == [token for token in beam if token != 2]
            text, *rest = re.split("|".join(stops), expected.decode(beam))
            assert output.text.rstrip("\ufffd") == text.rstrip("\ufffd")
            assert output.finish_reason == ("stop" if rest else "length")
    assert engine.core.scheduler.cache.blocks.in_use == 0


@pytest.mark.parametrize("settings", [{}, {"max_batch_tokens": 7, "overlap": "on"}], ids=str)
def test_every_beam_carries_its_prompts_scores(tiny, start_engine, settings):
    engine = start_engine(tiny, **settings)
    expected = Reference(tiny)
    prompt = list(range(30, 70))
    beams = expected.generate(prompt, 8, num_beams=3, num_return_sequences=3)
    scores = expected.chosen(prompt[:1], prompt[1:])
    request = Request(input_ids=prompt, max_tokens=8, beam_width=3, return_prompt_log_probs=True)
    for _ in range(2):  # the second time, the prefix cache holds the prompt
        (row,) = complete(engine, [request])
        for output, beam in zip(row, beams, strict=True):
            assert [token.id for token in output.prompt + output.tokens] == prompt + beam
            got = [token.log_prob for token in output.prompt[1:] + output.tokens]
            assert got == pytest.approx(scores + expected.chosen(prompt, beam), abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "more"), [("doge", DOGE), ("mamba", {}), ("t5", {"decoder_start_token_id": 0})]
)
def test_beams_equal_transformers_on_the_other_runners(model_type, more, tmp_path, start_engine):
    checkpoint = save_tiny(tmp_path, model_type, **more)
    check_beams(start_engine(checkpoint), Reference(checkpoint), CASES[:2], eos=2)


def test_beams_share_their_prompts_blocks(tiny, start_engine):
    engine = start_engine(tiny)
    engine.add(Request(input_ids=tuple(range(10, 110)), max_tokens=8, beam_width=8))
    peak = 0
    while engine.core.busy:
        engine.step()
        peak = max(peak, engine.core.scheduler.cache.blocks.in_use)
    assert 6 < peak <= 6 + 8


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


WORD = {"type": "string", "maxLength": 8}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 99}),
    record(ok={"type": "boolean"}),
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"enum": ["red", "grün", "青", None]},
    record(inner=record(x=DIGIT, y={"type": "null"})),
    record(code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{3}$"}),
    {"anyOf": [DIGIT, record(word=WORD)]},
    {"$defs": {"d": DIGIT}, **record(a={"$ref": "#/$defs/d"}, b={"const": "fixed"})},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    record(
        day={"type": "string", "format": "date"},
        share={"type": "number", "minimum": 0, "maximum": 1},
    ),
]


def guided(kind, guide, seed):
    return Request(
        text_input="Answer:",
        max_tokens=48,
        temperature=1,
        seed=seed,
        guided_decoding_guide_type=kind,
        guided_decoding_guide=guide,
    )


def test_every_guided_generation_that_stops_is_valid(tmp_path, start_engine):
    """A real vocabulary has tokens that span several parts of a grammar."""
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    engine = start_engine(save_tiny(tmp_path, "gpt2", tokenizer, **sizes))
    schemas = [schema for schema in SCHEMAS for _ in range(20)]
    rows = complete(
        engine, [guided("json_schema", json.dumps(s), seed) for seed, s in enumerate(schemas)]
    )
    stopped = [
        (s, out.text)
        for s, (out,) in zip(schemas, rows, strict=True)
        if out.finish_reason == "stop"
    ]
    assert len(stopped) >= 180
    for schema, text in stopped:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())

    for kind, guide, pattern in (
        ("regex", r"\d{3}-[a-c]{2}", r"\d{3}-[a-c]{2}"),
        ("ebnf_grammar", 'start: ("a" | "b") "+" /[0-9]/', r"[ab]\+[0-9]"),
        ("ebnf_grammar", 'root ::= "yes" | "no"', "yes|no"),
        ("json", "", r"(?s)\{.*"),
    ):
        for (output,) in complete(engine, [guided(kind, guide, seed) for seed in range(3)]):
            assert re.fullmatch(pattern, output.text)


@pytest.mark.parametrize(
    ("kind", "guide"),
    [
        ("regex", "(a"),
        ("json_schema", "{"),
        ("json_schema", '{"type": "nonsense"}'),
        ("json_schema", '{"type": "integer", "minimum": 2, "maximum": 1}'),
        ("ebnf_grammar", "start: missing"),
        ("ebnf_grammar", "root ::= ("),
        ("ebnf_grammar", "start: start"),
    ],
)
def test_a_bad_guide_is_refused_before_it_is_scheduled(tiny, start_engine, kind, guide):
    with pytest.raises(RequestError, match=r"^guided_decoding_guide: ") as refusal:
        start_engine(tiny).add(guided(kind, guide, 0))
    assert not any(dump in str(refusal.value) for dump in ("<state>", "| start:"))


def test_a_guide_that_would_take_seconds_to_compile_is_refused_by_its_limit(tiny, start_engine):
    def chain(count):
        rules = [f'r{i} ::= "a" r{i + 1}' for i in range(count - 2)]
        return "ebnf_grammar", "\n".join(["root ::= r0", *rules, f'r{count - 2} ::= "b"'])

    def nested(count):
        half = {"properties": {str(i): {} for i in range(count // 2 - 1)}}
        return "json_schema", json.dumps({"anyOf": [record(a=half), record(b=half)]})

    engine = start_engine(tiny)
    with pytest.raises(RequestError, match="has 3000 GBNF rules; the limit is 1000"):
        engine.inputs.process(guided(*chain(3000), 0))
    with pytest.raises(RequestError, match="has 4000 properties in all; the limit is 2000"):
        engine.inputs.process(guided(*nested(4000), 0))
    overlapping = {"properties": {"0": {}, "a": {}}, "required": [str(i) for i in range(2000)]}
    with pytest.raises(RequestError, match="has 2001 properties in all; the limit is 2000"):
        engine.inputs.process(guided("json_schema", json.dumps(overlapping), 0))
    assert engine.inputs.process(guided(*chain(1000), 0)).engine.grammar
    assert engine.inputs.process(guided(*nested(2000), 0)).engine.grammar
