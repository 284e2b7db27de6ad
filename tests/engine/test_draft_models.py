"""A draft model changes nothing but the number of steps."""

import random

import pytest
import torch

from tests.support.loras import peft_reference, save_lora
from tests.support.reference import Reference
from tests.support.tiny import byte_level_tokenizer, save_tiny, sentencepiece_tokenizer
from triton_lm.api.errors import SetupError
from triton_lm.api.request import Request
from triton_lm.engine.drafts.policy import DraftPolicy
from triton_lm.frontend.engine import complete

SHAPINGS = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.7, "top_p": 0.9, "seed": 2, "num_return_sequences": 2},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "num_top_log_probs": 2},
    {"logit_bias": {7: 3}, "min_tokens": 20, "bad_words": ("the",)},
]


@pytest.fixture(scope="module")
def similar(tiny, tmp_path_factory):
    """The tiny model with a little noise, and a table that is padded further."""
    model, folder = Reference(tiny).model, tmp_path_factory.mktemp("similar")
    torch.manual_seed(1)
    model.resize_token_embeddings(528, mean_resizing=False)
    for weight in model.parameters():
        weight.data += 0.008 * torch.randn_like(weight)
    model.save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def always(monkeypatch):
    """The policy reads the clock, and a draft model of the same size is never worth it."""
    monkeypatch.setattr(DraftPolicy, "is_worth", lambda self, _: self._timer.seconds > 0)
    monkeypatch.setattr(DraftPolicy, "may_prefill", lambda *_: True)


def drafter(engine):
    return engine.core.speculation.proposers[-1]


def tokens(engine, requests):
    rows = complete(engine, requests)
    return [
        [(t.id, pytest.approx(t.log_prob, abs=1e-4)) for t in o.tokens] for r in rows for o in r
    ]


@pytest.mark.parametrize(
    "settings",
    [{}, {"overlap": "on"}, {"kv_cache_memory": "64KiB"}, {"draft_precision": "int8"}],
    ids=str,
)
def test_the_output_is_the_same_as_without_it(tiny, similar, start_engine, always, settings):
    drafted = start_engine(tiny, draft_model=similar, **settings)
    plain, rng = start_engine(tiny, speculative_tokens=0), random.Random(0)
    for _ in range(12):
        requests = [
            Request(
                input_ids=tuple(rng.randrange(6, 500) for _ in range(rng.randint(1, 60))),
                max_tokens=rng.randint(20, 40),
                **rng.choice(SHAPINGS),
            )
            for _ in range(rng.randint(1, 3))
        ]
        got = [
            [(t.id, t.log_prob) for t in o.tokens] for r in complete(drafted, requests) for o in r
        ]
        assert got == tokens(plain, requests)
    assert min(drafter(drafted).accepted, drafter(drafted).rejected) > 50


@pytest.mark.parametrize("shaping", SHAPINGS[:4], ids=str)
def test_a_copy_of_the_model_drafts_only_right_tokens(tiny, start_engine, always, shaping):
    """This shows that its cache, its penalties and its noise follow the sequence."""
    engine = start_engine(tiny, draft_model=tiny, draft_precision="fp32")
    for _ in range(2):  # the second time, from its prefix cache
        complete(
            engine, [Request(input_ids=range_of(50), max_tokens=60, ignore_eos=True, **shaping)]
        )
    assert drafter(engine).accepted > 60
    assert drafter(engine).rejected == 0


def test_with_overlap_it_drafts_only_while_no_step_runs(tiny, start_engine, always, monkeypatch):
    """On a GPU it would wait for that step, and seem far too slow."""
    engine, running = start_engine(tiny, draft_model=tiny, overlap="on"), []
    submit = drafter(engine).executor.submit

    def noting(step):
        running.append(len(engine.core.executor.queue))
        return submit(step)

    monkeypatch.setattr(drafter(engine).executor, "submit", noting)
    request = Request(input_ids=range_of(30), max_tokens=60, ignore_eos=True)
    complete(engine, [request])
    assert set(running) == {0}
    assert drafter(engine).accepted > 30
    monkeypatch.setattr(DraftPolicy, "is_worth", lambda *_: False)
    before = engine.core.executor.overlapped
    complete(engine, [request])
    assert engine.core.executor.overlapped - before > 30


def range_of(length):
    return tuple(range(30, 30 + length))


def test_prompt_lookup_goes_first(tiny, similar, start_engine, always):
    engine = start_engine(tiny, draft_model=similar)
    complete(engine, [Request(input_ids=(7,) * 20, max_tokens=40, logit_bias={7: 100})])
    assert engine.core.speculation.accepted > 30
    assert drafter(engine).accepted == drafter(engine).rejected == 0


def test_it_drafts_for_a_lora_and_stops_at_its_own_context(tiny, tmp_path, start_engine, always):
    short = save_tiny(tmp_path / "short", max_position_embeddings=48)
    lora = save_lora(tiny, tmp_path / "slight", size=0.01)
    engine = start_engine(tiny, draft_model=short, lora=(lora,))
    request = Request(input_ids=range_of(20), max_tokens=60, lora_name="slight", ignore_eos=True)
    ((output,),) = complete(engine, [request])
    expected = peft_reference(tiny, lora).greedy(range_of(20), 60, eos_token_id=None)
    assert [token.id for token in output.tokens] == expected
    assert 0 < drafter(engine).accepted < 28


def test_a_failing_draft_model_harms_no_request(tiny, start_engine, always, monkeypatch, caplog):
    engine = start_engine(tiny, draft_model=tiny)
    monkeypatch.setattr(drafter(engine).executor, "submit", lambda step: 1 / 0)
    ((output,),) = complete(engine, [Request(input_ids=range_of(9), max_tokens=8)])
    assert [token.id for token in output.tokens] == Reference(tiny).greedy(range_of(9), 8)
    assert "a step of the draft model failed" in caplog.text
    assert drafter(engine)._cache.blocks.in_use == 0


def test_the_load_refuses_a_pair_that_cannot_work(tiny, tmp_path, start_engine):
    other = save_tiny(tmp_path / "other", tokenizer=sentencepiece_tokenizer())
    with pytest.raises(SetupError, match="the draft model has another vocabulary"):
        start_engine(tiny, draft_model=other)
    recurrent = save_tiny(tmp_path / "mamba", "mamba")
    with pytest.raises(SetupError, match="the checkpoint cannot take back a wrong draft"):
        start_engine(recurrent, draft_model=tiny)
    with pytest.raises(SetupError, match="the draft model cannot take back a wrong draft"):
        start_engine(tiny, draft_model=recurrent)
