"""Detokenizing and stops, against a search of the whole decoded string."""

import functools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, ByT5Tokenizer

from tests.support.reference import FLAN, GPT2, SMOL
from tests.support.templates import stream_of
from tests.support.tiny import TEXT, byte_level_tokenizer, sentencepiece_tokenizer
from triton_lm.api.errors import RequestError
from triton_lm.api.output import Token
from triton_lm.api.request import Request, Sampling
from triton_lm.frontend.input_processor import InputProcessor
from triton_lm.text.completion import Completion
from triton_lm.text.stops import StopMatcher

TOKENIZERS = {
    "byte-level": byte_level_tokenizer,
    "sentencepiece": sentencepiece_tokenizer,
    "gpt2": functools.cache(lambda: AutoTokenizer.from_pretrained(GPT2)),
    "smol": functools.cache(lambda: AutoTokenizer.from_pretrained(SMOL)),
    "byt5": functools.cache(ByT5Tokenizer),
}


@functools.cache
def processor_for(name):
    return make_processor(TOKENIZERS[name]())


def make_processor(tokenizer, two_stacks=False, **generation):
    return InputProcessor(tokenizer, generation, len(tokenizer), 4096, two_stacks)


def decode(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def follow(processor, tokens, **request):
    """The chunks that a stream of these generated tokens gives."""
    request = {"text_input": "So", "max_tokens": len(tokens), **request}
    return stream_of(processor, processor.process(Request.of(request)), tokens)


def before_first(text, stops):
    return text[: min((text.find(stop) for stop in stops if stop in text), default=len(text))]


@settings(max_examples=2000)
@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=5), max_size=4),
)
def test_any_cut_streams_to_a_whole_string_search(pieces, stops):
    matcher, seen, sent = StopMatcher(tuple(stops)), "", ""
    for piece in pieces:
        seen += piece
        sent += matcher.push(piece)
        if matcher.stopped:
            break
        held = seen[len(sent) :]
        assert not held or any(stop.startswith(held) for stop in stops), "held more than needed"
    assert sent + matcher.flush() == before_first("".join(pieces), stops)


ALPHABET = " \n\tab.é日本🙂\ufffd"


@pytest.mark.parametrize("name", TOKENIZERS)
@given(
    st.lists(st.text(ALPHABET, min_size=1), min_size=1),
    st.lists(st.text(ALPHABET, max_size=3), max_size=3),
)
def test_any_tokens_stream_to_the_decoded_text(name, parts, stops):
    tokenizer, processor = TOKENIZERS[name](), processor_for(name)
    prompt = tokenizer.encode("So", add_special_tokens=False)
    tokens = [token for part in parts for token in tokenizer.encode(part, add_special_tokens=False)]
    stops = list(filter(None, stops))
    whole = decode(tokenizer, prompt + tokens).removeprefix("So")
    if not tokens:
        return
    chunks = follow(processor, tokens, stop_words=stops)
    assert "".join(chunk.text for chunk in chunks) == before_first(whole, stops)
    stopped = any(stop in whole for stop in stops)
    assert [c.finish_reason for c in chunks] == [""] * (len(chunks) - 1) + [
        "stop" if stopped else "length"
    ]
    ids = [token.id for chunk in chunks for token in chunk.tokens]
    assert ids == tokens[: len(ids)]
    assert stopped or ids == tokens


def test_ids_end_with_the_token_that_completed_the_winning_stop():
    processor = processor_for("byte-level")
    x, a, b, c, d = processor.prompts.plain("x") + [processor.prompts.plain(ch)[0] for ch in "abcd"]
    for last, text, ids in ((d, "x", [x, a, b, c, d]), (x, "xa", [x, a, b, c])):
        chunks = follow(processor, [x, a, b, c, last, x], stop_words=["abcd", "bc"])
        assert "".join(chunk.text for chunk in chunks) == text
        assert [token.id for chunk in chunks for token in chunk.tokens] == ids


@pytest.mark.parametrize("name", ["gpt2", "sentencepiece"])
@given(
    st.lists(
        st.sampled_from(["\n", "def", " ", " the", "();", "License", "é", " 日本"]), min_size=1
    ),
    st.lists(
        st.sampled_from(["\ndef ", ")", " ", "\n\n", "ice", " t", "(); the", "e L"]),
        min_size=1,
        max_size=3,
    ),
)
def test_ids_end_exactly_at_a_stop_that_came_as_ids(name, parts, stops):
    """FauxPilot's proxy decodes the ids, and removes a stop only from the very end."""
    tokenizer, processor = TOKENIZERS[name](), processor_for(name)
    start = tokenizer.encode("\0", add_special_tokens=False)

    def ids_of(text):
        return tokenizer.encode(f"\0{text}", add_special_tokens=False)[len(start) :]

    whole = "".join(parts)
    chunks = follow(processor, ids_of(whole), stop_sequences=[ids_of(stop) for stop in stops])
    text = decode(tokenizer, start + [token.id for chunk in chunks for token in chunk.tokens])[1:]
    before = before_first(whole, stops)
    assert whole.startswith(text)
    assert text in ([whole] if before == whole else [before + stop for stop in stops])


@pytest.mark.parametrize("name", ["byte-level", "sentencepiece"])
def test_a_cut_character_is_dropped_and_a_continued_one_is_completed(name):
    processor = processor_for(name)
    ids = processor.prompts.plain("a🙂")
    assert "".join(c.text for c in follow(processor, ids[:-1])).strip() == "a"
    chunks = follow(processor, ids[-2:], text_input=None, input_ids=ids[:-2])
    assert [chunk.text for chunk in chunks] == ["", "🙂"]


def test_sentencepiece_keeps_the_space_after_a_prompt_and_drops_it_at_the_start():
    processor = processor_for("sentencepiece")
    ids = processor.prompts.plain("the License")
    assert "".join(c.text for c in follow(processor, ids)) == " the License"
    assert "".join(c.text for c in follow(processor, ids, text_input="")) == "the License"


def test_t5_text_equals_its_tokenizers():
    tokenizer = AutoTokenizer.from_pretrained(FLAN)
    processor, rng = make_processor(tokenizer, True, decoder_start_token_id=0), random.Random(0)
    for _ in range(100):
        ids = [rng.randrange(3, 32000) for _ in range(8)]
        assert "".join(c.text for c in follow(processor, ids)) == decode(tokenizer, ids)


def test_work_per_token_does_not_grow():
    processor = processor_for("sentencepiece")
    processed = processor.process(
        Request(text_input="So", max_tokens=3000, stop_words=("never said",))
    )
    completion, sizes = Completion(processed.text, processor.vocabulary), []
    for token in processor.prompts.plain(TEXT)[:2000]:
        completion.extend([Token(token)])
        completion.take()
        state = [*vars(completion).values(), *vars(completion._stops).values()]
        sizes.append(
            sum(len(each) for each in state if isinstance(each, str | bytes | tuple | list))
        )
    assert len(sizes) == 2000
    assert max(sizes) <= 1 + len("never said")


def test_stops_ignore_the_prompt_empty_strings_and_what_comes_before_min_tokens():
    processor = processor_for("gpt2")
    ids = processor.prompts.plain(" one. two. three.")
    assert (
        follow(processor, ids, text_input="halt", stop_words=["halt", ""])[-1].finish_reason
        == "length"
    )
    assert (
        "".join(c.text for c in follow(processor, ids, stop_words=["."], min_tokens=3))
        == " one. two"
    )


def test_any_listed_eos_ends_the_text_unprinted():
    tokenizer = TOKENIZERS["gpt2"]()
    processor = make_processor(tokenizer, eos_token_id=[50256, 13])
    chunks = follow(processor, tokenizer.encode(" one. two"))
    assert [(c.text, c.finish_reason) for c in chunks] == [(" one", ""), ("", "stop")]


def test_a_stop_word_may_name_a_special_token():
    processor = processor_for("smol")
    chunks = follow(
        processor, processor.prompts.plain("hi<|im_start|>more"), stop_words=["<|im_start|>"]
    )
    assert ("".join(c.text for c in chunks), chunks[-1].finish_reason) == ("hi", "stop")


def test_one_bos_and_empty_prompts():
    processor = processor_for("sentencepiece")
    for text in ("the", "<s>the", ""):
        prompt = processor.process(Request(text_input=text)).engine.prompt
        assert (prompt[0], prompt.count(1)) == (1, 1)
    with pytest.raises(RequestError, match=r"input_ids: is empty.*no BOS"):
        processor_for("byt5").process(Request(input_ids=()))


def test_suffix_uses_the_fill_in_the_middle_tokens():
    processed = processor_for("byte-level").process(Request(text_input="a", suffix="b"))
    assert (
        byte_level_tokenizer().decode(processed.engine.prompt)
        == "<fim_prefix>a<fim_suffix>b<fim_middle>"
    )
    with pytest.raises(RequestError, match="suffix: this checkpoint has no fill"):
        processor_for("gpt2").process(Request(text_input="a", suffix="b"))


@pytest.mark.parametrize(
    ("config", "asked", "expected"),
    [
        ({}, {}, Sampling()),
        ({"temperature": 0.6}, {}, Sampling()),
        ({"temperature": 0.6}, {"do_sample": True}, Sampling(0.6)),
        ({"do_sample": True}, {"do_sample": False, "top_p": 0.5}, Sampling()),
        ({}, {"top_p": 0.5}, Sampling(1, 0, 0.5)),
        ({}, {"temperature": 1, "top_p": 0}, Sampling(1)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {}, Sampling(0.6, 20)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 2}, Sampling(2, 20)),
        ({"do_sample": True, "top_k": 20}, {"top_k": 1}, Sampling()),
        ({"do_sample": True, "top_k": 20}, {"temperature": 0}, Sampling()),
    ],
)
def test_unset_values_follow_the_generation_config(config, asked, expected):
    processor = make_processor(byte_level_tokenizer(), repetition_penalty=1.2, **config)
    processed = processor.process(Request(text_input="a", **asked))
    assert (
        processed.engine.sampling,
        processed.engine.penalties[0],
        processed.engine.max_tokens,
    ) == (expected, 1.2, 256)
