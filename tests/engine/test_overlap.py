"""Scheduling a step while the one before it runs, on an executor that lags as a GPU does."""

import json
import pickle
import random

import numpy as np
import pytest

from tests.engine.test_loop import TIGHT, run
from tests.support.forks import FORKS
from tests.support.reference import Reference
from tests.support.steps import to_bytes
from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.executor.startup.build import open_executor
from triton_lm.executor.step import StepOutput
from triton_lm.frontend.engine import complete

PROMPT = tuple(range(100, 114))


def outputs(engine, requests):
    rows = complete(engine, requests)
    assert engine.core.scheduler.cache.blocks.in_use == 0
    return rows


def test_a_healed_prompt_runs_ahead_only_after_its_rewritten_tokens(start_engine, tiny):
    request = Request(text_input="the Licen", token_healing=True, max_tokens=12, ignore_eos=True)
    (plain,), (ahead,) = (
        outputs(start_engine(tiny, overlap=overlap), [request])[0] for overlap in ("off", "on")
    )
    model = Reference(tiny)
    ids = model.encode("the Licen")[: plain.num_input_tokens] + [each.id for each in ahead.tokens]
    assert plain.num_input_tokens < len(model.encode("the Licen"))
    assert model.decode(ids) == "the Licen" + ahead.text == "the Licen" + plain.text


def random_request(rng):
    stem = [rng.randrange(6, 40) for _ in range(rng.choice([3, 40]))] * 14
    style = rng.choice(
        [
            {},
            {"stop_words": ["e", "th"]},
            {"stop_token_ids": rng.sample(range(512), 60), "temperature": 1.0},
            {"repetition_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": -0.3},
            {"temperature": 0.9, "top_p": 0.9, "num_return_sequences": 3, "frequency_penalty": -2},
            {"logit_bias": {2: 100, 9: 50}, "min_tokens": 3},
            {"logit_bias": {9: 50, 10: 45}, "bad_sequences": [[9, 9, 9], [11]]},
            {"beam_width": 3, "repetition_penalty": 1.3},
            {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[a-c]{2,9}x"},
            {"return_prompt_log_probs": True, "num_top_log_probs": 2, "describe_tokens": True},
            {"max_tokens": 0},
        ]
    )
    common = {"max_tokens": rng.randint(3, 30), "seed": rng.randrange(99)}
    return Request(input_ids=stem[: rng.randint(1, 40)], **(common | style))


@pytest.mark.parametrize(
    "settings",
    [{}, {"kv_cache_memory": TIGHT}, {"max_batch_tokens": 7, "max_sequences": 3}],
    ids=str,
)
def test_random_traffic_gets_the_output_that_it_gets_without_overlap(tiny, start_engine, settings):
    plain = start_engine(tiny, overlap="off", speculative_tokens=0)
    engine = start_engine(tiny, overlap="on", **settings)
    for seed in range(15):
        rng, asked = random.Random(seed), {}
        arriving = [random_request(rng) for _ in range(rng.choice([2, 8]))]
        aborted = set()
        while arriving or engine.core.busy:
            if arriving and rng.random() < 0.3:
                request = arriving.pop()
                asked[engine.add(request)] = request
            if asked and rng.random() < 0.02:
                engine.outputs.remove(generation := rng.choice([*asked]))
                aborted.add(generation)
            assert aborted.isdisjoint(engine.step())
        assert engine.core.scheduler.cache.blocks.in_use == 0
        for generation in asked.keys() - aborted:
            (expected,), (got,) = outputs(plain, [asked[generation]]), generation.take().grid
            for ours, theirs in zip(got, expected, strict=True):
                assert (ours.text, ours.finish_reason) == (theirs.text, theirs.finish_reason)
                pairs = zip(ours.prompt + ours.tokens, theirs.prompt + theirs.tokens, strict=True)
                assert all(a.id == b.id and abs(a.log_prob - b.log_prob) < 1e-4 for a, b in pairs)
    assert engine.core.executor.overlapped > len(engine.core.executor.steps) / 3
    assert engine.core.speculation.accepted > 0


def test_a_token_computed_past_a_stop_leaves_no_trace(tiny, start_engine):
    engine = start_engine(tiny, overlap="on", speculative_tokens=0)
    first, stop, beyond = Reference(tiny).greedy(PROMPT, 3)
    ((output,),) = outputs(engine, [Request(input_ids=PROMPT, stop_token_ids=[stop])])
    # The stop is the 16th token, so the step that ran ahead of it filled a block.
    assert engine.core.executor.steps[-1].forward.starts.tolist() == [15]
    assert [token.id for token in output.tokens] == [first, stop]
    assert output.text == Reference(tiny).decode([first]).rstrip("\ufffd")
    assert output.cum_log_prob == pytest.approx(
        sum(Reference(tiny).chosen(PROMPT, [first, stop])), abs=1e-4
    )
    before = engine.core.scheduler.reused_tokens
    outputs(engine, [Request(input_ids=(*PROMPT, first, stop, beyond), max_tokens=1)])
    assert engine.core.scheduler.reused_tokens == before


def test_every_decode_step_overlaps_and_none_runs_past_max_tokens(tiny, start_engine):
    engine = start_engine(tiny, overlap="on", speculative_tokens=0)
    asked = Request(input_ids=PROMPT, max_tokens=128 - len(PROMPT), ignore_eos=True)
    assert run(engine, [asked]) == [
        Reference(tiny).greedy(PROMPT, asked.max_tokens, eos_token_id=None)
    ]
    assert (len(engine.core.executor.steps), engine.core.executor.overlapped) == (114, 113)


@pytest.mark.parametrize(
    "style",
    [
        {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[a-z]{40}"},
        {"beam_width": 2},
        {"bad_sequences": [[7, 8]]},
    ],
    ids=str,
)
def test_a_request_that_needs_its_last_token_is_waited_for(tiny, start_engine, style):
    engine = start_engine(tiny, overlap="on")
    outputs(engine, [Request(input_ids=PROMPT, max_tokens=8, **style)])
    assert engine.core.executor.overlapped == 0


def test_overlap_is_off_by_default_on_a_cpu(tiny, start_engine):
    engine = start_engine(tiny, device_map="cpu")
    engine.add(Request(input_ids=PROMPT, stream=True))
    assert len(engine.step()) == 1


def test_a_result_can_be_fetched_after_the_next_step_has_run(tiny, start_engine):
    engine = start_engine(tiny, device_map="cpu", overlap="on")
    engine.core.executor = engine.core.executor.executor
    (tokens,) = run(engine, [Request(input_ids=PROMPT, max_tokens=9)])
    assert tokens == Reference(tiny).greedy(PROMPT, 9)


def test_penalties_send_only_the_newest_token(tiny, start_engine):
    engine = start_engine(tiny, overlap="on", speculative_tokens=0)
    asked = Request(input_ids=PROMPT, max_tokens=40, repetition_penalty=1.5, end_id=-1)
    assert run(engine, [asked]) == [
        Reference(tiny).greedy(PROMPT, 40, repetition_penalty=1.5, eos_token_id=None)
    ]
    sent = [step.sampling.penalties for step in engine.core.executor.steps]
    assert [len(each.prompt_tokens) + len(each.output_tokens) for each in sent] == [14] + [1] * 39


def serve_steps(pipe, settings):
    with open_executor(settings) as executor:
        while data := pipe.recv_bytes():
            output = vars(executor.submit(pickle.loads(data))())
            lists = {name: array.tolist() for name, array in output.items() if array is not None}
            pipe.send_bytes(json.dumps(lists).encode())


def test_another_process_can_run_the_steps_from_their_bytes(tiny, start_engine, monkeypatch):
    def submit(step):
        pipe.send_bytes(to_bytes(step))
        assert pipe.poll(300)
        arrays = {name: np.array(values) for name, values in json.loads(pipe.recv_bytes()).items()}
        return lambda: StepOutput(**arrays)

    pipe, theirs = FORKS.Pipe()
    settings = Settings(checkpoint=tiny, precision="fp32", kv_cache_memory="64MiB")
    (process := FORKS.Process(target=serve_steps, args=(theirs, settings), daemon=True)).start()
    rng = random.Random(0)
    requests = [random_request(rng) for _ in range(30)]
    expected, engine = run(start_engine(tiny), requests), start_engine(tiny, overlap="on")
    monkeypatch.setattr(engine.core.executor, "submit", submit)
    assert run(engine, requests) == expected
    pipe.send_bytes(b"")
    process.join()
