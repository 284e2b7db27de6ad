"""Prompts and stops at an editor's cursor."""

import copy
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tiny import byte_level_tokenizer
from tests.unit.test_text import TOKENIZERS, follow, make_processor, processor_for
from triton_lm.api.errors import RequestError
from triton_lm.api.request import Request
from triton_lm.text.stops import LineStops

WORDS = st.lists(st.sampled_from(["the", " Licen", "se", " ", "\n", "é", "🙂", "(", " re"]))


@pytest.mark.parametrize("name", ["gpt2", "smol", "sentencepiece"])
@settings(max_examples=100)
@given(WORDS, st.randoms())
def test_whatever_healing_lets_the_model_write_continues_the_prompt(name, words, rng):
    processor, tokenizer, text = processor_for(name), TOKENIZERS[name](), "So" + "".join(words)
    processed = processor.process(Request(text_input=text, token_healing=True))
    assert processed.engine.prompt + processed.text.healed == tokenizer.encode(text)
    guide, written = processed.engine.guide, []
    while guide:
        written.append(int(rng.choice(np.unpackbits(guide.mask(), bitorder="little").nonzero()[0])))
        guide = guide.advance(written[-1])
    written += processor.prompts.plain("a")
    chunks = follow(processor, written, text_input=text, token_healing=True)
    whole = tokenizer.decode(processed.engine.prompt + written, skip_special_tokens=True)
    assert text + "".join(chunk.text for chunk in chunks) == whole


def test_healing_takes_off_the_whole_start_of_a_word_and_leaves_a_prompt():
    processor, tokenizer = processor_for("gpt2"), TOKENIZERS["gpt2"]()
    processed = processor.process(Request(text_input="x = 1; retu", token_healing=True))
    assert [tokenizer.decode(token) for token in processed.text.healed] == [" ret", "u"]
    assert processor.process(Request(text_input="Th", token_healing=True)).text.healed == []
    with pytest.raises(RequestError, match="token_healing: cannot be used with a guide"):
        Request(text_input="a", token_healing=True, guided_decoding_guide_type="json")


def with_tokens(*names):
    tokenizer = copy.deepcopy(byte_level_tokenizer())
    tokenizer.add_tokens(list(names), special_tokens=True)
    return tokenizer


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"suffix": ""}, "<fim_prefix>ab<fim_suffix><fim_middle>"),
        ({"line": "L"}, "<fim_prefix>ab<fim_suffix>yz<fim_middle>L"),
        (
            {"files": [("f.py", "1")]},
            "<file_sep>f.py\n1\n<file_sep>\n<fim_prefix>ab<fim_suffix>yz<fim_middle>",
        ),
        (
            {"text_input": "0123456789", "suffix": "0123456789", "files": [("f.py", "1")]}
            | {"truncate_prompt_tokens": 11},
            "<fim_prefix>456789<fim_suffix>01<fim_middle>",
        ),
    ],
)
def test_the_parts_of_an_infill_prompt(asked, expected):
    tokenizer = with_tokens("<file_sep>")
    request = Request.of({"text_input": "ab", "suffix": "yz", "infill": True} | asked)
    assert tokenizer.decode(make_processor(tokenizer).process(request).engine.prompt) == expected


def test_codestral_puts_the_suffix_first():
    tokenizer = copy.deepcopy(TOKENIZERS["gpt2"]())
    tokenizer.add_tokens(["[PREFIX]", "[SUFFIX]"], special_tokens=True)
    processed = make_processor(tokenizer).process(Request(text_input="a", suffix="z"))
    assert tokenizer.decode(processed.engine.prompt) == "[SUFFIX]z[PREFIX]a"


@given(st.lists(st.text("a \t\n;", max_size=4)), st.integers(1, 3))
def test_a_dedent_ends_the_text_however_it_is_cut(pieces, indent):
    stops, sent = LineStops((";",), indent, 0), ""
    for piece in pieces:
        sent += "" if stops.stopped else stops.push(piece)
    first, *lines = "".join(pieces).split(";")[0].split("\n")
    shallow = [i for i, line in enumerate(lines) if 0 <= line.find("a") < indent and line.strip()]
    assert sent + stops.flush() == "\n".join([first, *lines[: min(shallow, default=len(lines))]])


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["a", "b", "\n", "<|im_start|>", "<repo_name>"]), min_size=1))
def test_a_stop_word_may_hold_a_special_token_among_other_text(parts):
    processor, stops = processor_for("smol"), ["a<|im_start|>b", "\n<|im_end|>"]
    text = "".join(parts).replace("<repo_name>", "") + "<|im_end|>"
    ids = processor.prompts.plain("".join(parts) + "<|im_end|>")
    expected = re.sub(r"<\|\w+\|>", "", re.split("|".join(map(re.escape, stops)), text)[0])
    assert "".join(chunk.text for chunk in follow(processor, ids, stop_words=stops)) == expected


def test_truncation_keeps_the_end_and_the_bos():
    processor, text = processor_for("sentencepiece"), "the License " * 5000
    ids = TOKENIZERS["sentencepiece"]().encode(text)
    for count, kept in ((5, 5), (-1, 4096 - 96)):
        processed = processor.process(
            Request(text_input=text, truncate_prompt_tokens=count, max_tokens=96)
        )
        assert processed.engine.prompt == ids[:1] + ids[1 - kept :]
