"""One request's size or failure costs no other its answer, and the engine's limits hold."""

import pytest

from tests.engine.test_architectures import DOGE
from tests.engine.test_loop import ids, run, tokens_of
from tests.support.reference import Reference
from tests.support.tiny import save_tiny
from triton_lm.api.request import Request
from triton_lm.engine import input_batch
from triton_lm.engine.drafts.lookup import PromptLookup
from triton_lm.frontend.engine import complete
from triton_lm.text.completion import Completion


class PanicException(BaseException):
    """As the libraries written in Rust raise it."""


def batches_of(engine, monkeypatch, overlap=False):
    """For each forward from now on: its sequences, and its tokens with the encoder's."""
    forward, seen = engine.core.executor.runner.forward, []

    def recording(inputs, sampled):
        assert overlap or len(inputs.starts) <= len(engine.core.scheduler.running)
        tokens = len(inputs.token_ids) + len(inputs.encoder_token_ids)
        seen.append((len(engine.core.scheduler.running), tokens))
        return forward(inputs, sampled)

    monkeypatch.setattr(engine.core.executor.runner, "forward", recording)
    return seen


def test_a_small_request_passes_one_with_256_sequences_and_neither_changes(tiny, start_engine):
    engine = start_engine(tiny)
    wide = Request(
        input_ids=(7, 8),
        max_tokens=24,
        temperature=1,
        seed=1,
        num_return_sequences=256,
        ignore_eos=True,
    )
    prompt = tuple(range(10, 110))
    (expected,) = ids(complete(engine, [wide]))
    first = engine.add(wide)
    for _ in range(9):
        engine.step()
    assert len(engine.core.scheduler.running) == 256
    second = engine.add(Request(input_ids=prompt, max_tokens=4))
    for _ in range(5):
        engine.step()
    assert tokens_of(second) == Reference(tiny).greedy(prompt, 4)
    while engine.core.busy:
        engine.step()
    assert ids(first.take().grid) == [expected]


def test_an_encoders_prompt_counts_against_the_budget(tmp_path, start_engine, monkeypatch):
    checkpoint = save_tiny(tmp_path, "t5", decoder_start_token_id=0)
    engine = start_engine(checkpoint, max_batch_tokens=16)
    seen = batches_of(engine, monkeypatch)
    prompts = [tuple(range(10 + i, 10 + i + length)) for i, length in enumerate([120, 6, 6] * 4)]
    answers = run(engine, [Request(input_ids=prompt, max_tokens=3) for prompt in prompts])
    reference = Reference(checkpoint)
    assert answers == [reference.greedy(prompt, 3) for prompt in prompts]
    assert [tokens for _, tokens in seen if tokens > 16] == [121] * 4  # an encoder reads it whole


@pytest.mark.parametrize(("model_type", "more"), [("llama", {}), ("doge", DOGE)])
@pytest.mark.parametrize("most", [1, 3, 9])
def test_beams_keep_to_max_sequences(model_type, more, most, tmp_path, start_engine, monkeypatch):
    checkpoint = save_tiny(tmp_path, model_type, **more)
    engine, reference = start_engine(checkpoint, max_sequences=most), Reference(checkpoint)
    seen = batches_of(engine, monkeypatch)
    cases = [(tuple(range(10 + i, 30)), width) for i, width in enumerate([4, 1, 8, 4, 2])]
    rows = complete(
        engine, [Request(input_ids=p, max_tokens=6, beam_width=w, end_id=-1) for p, w in cases]
    )
    assert ids(rows) == [
        reference.generate(prompt, 6, num_beams=n, num_return_sequences=n, eos_token_id=None)
        for prompt, n in cases
    ]
    assert max(running for running, _ in seen) <= most
    assert engine.core.scheduler.cache.blocks.in_use == 0


@pytest.mark.parametrize("overlap", ["off", "on"])
@pytest.mark.parametrize("kind", [KeyError, RuntimeError, PanicException])
@pytest.mark.parametrize("place", ["forward", "sampler", "text", "drafts"])
def test_an_unexpected_exception_fails_only_its_request(
    tiny, start_engine, monkeypatch, caplog, place, kind, overlap
):
    engine, stem = start_engine(tiny, overlap=overlap), tuple(range(100, 132))

    def is_cursed(tokens):
        return 499 in tokens[:33] and len(tokens) > 35

    def computes_a_cursed_token(inputs, sampled):
        cursed = {each.slot for each in engine.core.scheduler.running if 499 in each.tokens[:33]}
        ends = inputs.starts + inputs.num_tokens
        return any(i in cursed and end > 35 for i, end in zip(inputs.slots, ends, strict=True))

    target, name, raises = {
        "forward": (engine.core.executor.runner, "forward", computes_a_cursed_token),
        "sampler": (
            input_batch,
            "bias_input",
            lambda rows: any(is_cursed(each.tokens) for _, each, _ in rows),
        ),
        "text": (
            Completion,
            "extend",
            lambda self, _: 499 in self._options.prompt and self._unread,
        ),
        "drafts": (
            PromptLookup,
            "propose",
            lambda _, asked: any(is_cursed(r.tokens) for r in asked),
        ),
    }[place]
    real = getattr(target, name)

    def faulty(*arguments):
        if raises(*arguments):
            raise kind("a bug")
        return real(*arguments)

    monkeypatch.setattr(target, name, faulty)
    prompts = [(*stem, last) for last in (499, 7, 499, 8)]
    results = run(engine, [Request(input_ids=p, max_tokens=12, min_tokens=1) for p in prompts])
    for error in results[::2]:
        assert (error.code, kind.__name__ in str(error)) == ("INTERNAL", True)
    assert results[1::2] == [
        Reference(tiny).greedy(prompt, 12, min_new_tokens=1) for prompt in prompts[1::2]
    ]
    assert "in faulty" in caplog.text

    seen = batches_of(engine, monkeypatch, overlap == "on")
    run(engine, [Request(input_ids=(token,), max_tokens=1) for token in (7, 8)])
    assert [tokens for _, tokens in seen] == [2]  # requests are batched again
