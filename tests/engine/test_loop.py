"""Batching, the prefix cache, drafts, graphs and faults, on a tiny model in this process."""

import random

import pytest
import torch

from tests.engine.test_architectures import DOGE
from tests.support.platforms import change_platform
from tests.support.reference import Reference
from tests.support.steps import chunk, packed
from tests.support.tiny import save_tiny
from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.devices.platform import PLATFORMS
from triton_lm.devices.recorder import host_reads
from triton_lm.executor.startup.capacity import largest_step
from triton_lm.frontend.engine import complete, open_engine

TIGHT = "48KiB"  # six blocks


def mixed_requests(count=16):
    rng = random.Random(0)
    stem = [rng.randrange(6, 500) for _ in range(12)] * 4
    styles = [
        {},
        {"temperature": 0.3},
        {"temperature": 1.2, "top_p": 0.8, "repetition_penalty": 1.3},
        {"top_k": 5, "frequency_penalty": 0.5, "num_return_sequences": 3},
        {"logit_bias": dict.fromkeys(stem[:3], 9), "temperature": 0.7, "presence_penalty": 0.2},
        {"beam_width": 3},
        {"return_prompt_log_probs": True, "num_top_log_probs": 2},
    ]
    return [
        Request(
            input_ids=stem[: rng.randint(1, 48)],
            max_tokens=rng.randint(1, 40),
            seed=i,
            **styles[i % len(styles)],
        )
        for i in range(count)
    ]


def ids(rows):
    return [[[token.id for token in output.tokens] for output in row] for row in rows]


def run(engine, requests):
    """Each request's tokens, or its error."""
    generations = [engine.add(request) for request in requests]
    while engine.core.busy:
        engine.step()
    assert engine.core.scheduler.cache.blocks.in_use == 0
    return [generation.error or tokens_of(generation) for generation in generations]


def tokens_of(generation):
    """Of all its sequences, since the last time."""
    return [token.id for output in generation.take().grid[0] for token in output.tokens]


@pytest.fixture(scope="module")
def solo_runs(tiny):
    """The ids for each of the mixed requests, alone and with nothing that saves time."""
    plain = Settings(
        checkpoint=tiny,
        precision="fp32",
        kv_cache_memory="64MiB",
        eager=True,
        prefix_cache=False,
        speculative_tokens=0,
    )
    with open_engine(plain) as engine:
        runs = [ids(complete(engine, [request]))[0] for request in mixed_requests()]
        assert engine.core.speculation.proposed == 0
    return runs


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_batch_tokens": 5},
        {"kv_cache_memory": TIGHT},
        {"max_sequences": 2, "prefix_cache": False},
        {"overlap": "on"},
        {"overlap": "on", "max_batch_tokens": 5},
        {"overlap": "on", "kv_cache_memory": TIGHT},
    ],
    ids=str,
)
def test_each_request_equals_its_plain_solo_run(tiny, start_engine, solo_runs, settings):
    engine = start_engine(tiny, **settings)
    assert ids(complete(engine, mixed_requests())) == solo_runs
    assert [ids(complete(engine, [request]))[0] for request in mixed_requests()] == solo_runs
    assert engine.core.scheduler.cache.blocks.in_use == 0
    assert 0 < engine.core.speculation.accepted < engine.core.speculation.proposed
    assert bool(engine.core.scheduler.preemptions) == ("kv_cache_memory" in settings)


@pytest.mark.parametrize("overlap", ["off", "on"])
def test_the_fallback_runner_preempts_forks_and_samples_alike(tmp_path, start_engine, overlap):
    checkpoint = save_tiny(tmp_path, "doge", **DOGE)
    roomy = start_engine(checkpoint)
    tight = start_engine(checkpoint, kv_cache_memory="96KiB", overlap=overlap)
    expected = [ids(complete(roomy, [request]))[0] for request in mixed_requests(8)]
    assert ids(complete(tight, mixed_requests(8))) == expected
    assert tight.core.scheduler.preemptions
    assert not tight.core.executor.runner._states


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_prefix_is_computed_once(tiny, start_engine, prefix_cache):
    engine = start_engine(tiny, prefix_cache=prefix_cache)

    def reused(**more):
        before = engine.core.scheduler.reused_tokens
        complete(engine, [Request(input_ids=tuple(range(50, 100)), max_tokens=2, **more)])
        return engine.core.scheduler.reused_tokens - before

    assert reused(num_return_sequences=4) == 3 * 48
    assert reused() == 48 * prefix_cache
    assert [reused(cache_salt="a"), reused(cache_salt="b"), reused(cache_salt="a")] == [
        0,
        0,
        48 * prefix_cache,
    ]


def test_min_tokens_ignore_eos_and_stop_ids(tiny, start_engine):
    engine, eager_to_end = (
        start_engine(tiny),
        {"input_ids": (7,), "max_tokens": 6, "logit_bias": {2: 100}},
    )
    first, delayed, ignored, other = run(
        engine,
        [
            Request(**eager_to_end),
            Request(**eager_to_end, min_tokens=3),
            Request(**eager_to_end, ignore_eos=True),
            Request(input_ids=(7,), logit_bias={99: 100}, stop_token_ids=(99,)),
        ],
    )
    assert (first, ignored, other) == ([2], [2] * 6, [99])
    assert delayed == [*Reference(tiny).greedy([7], 3, min_new_tokens=3), 2]


def test_a_request_that_bans_everything_fails_alone(tiny, start_engine):
    banned = Request(
        input_ids=(7,), bad_sequences=[[i] for i in range(512)], temperature=1, top_p=0.5
    )
    error, tokens = run(start_engine(tiny), [banned, Request(input_ids=(7,), max_tokens=4)])
    assert "leave no token" in str(error)
    assert tokens == Reference(tiny).greedy([7], 4)


@pytest.mark.parametrize("overlap", ["off", "on"])
def test_non_finite_logits_fail_their_row_and_poison_no_blocks(tiny, start_engine, overlap):
    engine, stem = start_engine(tiny, overlap=overlap), tuple(range(100, 118))
    engine.core.executor.runner.loaded.model.get_input_embeddings().register_forward_hook(
        lambda table, inputs, rows: rows.masked_fill(inputs[0][..., None] == 499, torch.nan)
    )
    error, neighbour = run(
        engine,
        [
            Request(input_ids=(*stem, 499), temperature=1, top_p=0.5),
            Request(input_ids=(7,), max_tokens=4),
        ],
    )
    assert (error.code, "not finite in fp32" in str(error)) == ("INTERNAL", True)
    (later,) = run(engine, [Request(input_ids=stem, max_tokens=4)])
    assert [neighbour, later] == [Reference(tiny).greedy(prompt, 4) for prompt in ([7], stem)]


@pytest.mark.parametrize("overlap", ["off", "on"])
def test_out_of_memory_shrinks_the_step_and_fails_only_what_cannot_fit(
    tiny, start_engine, monkeypatch, overlap
):
    engine = start_engine(tiny, overlap=overlap)
    forward = engine.core.executor.runner.forward

    def cramped(inputs, sampled):
        if len(inputs.token_ids) > 10 or max(inputs.starts + inputs.num_tokens) > 60:
            torch.empty(1 << 60, dtype=torch.uint8)
        return forward(inputs, sampled)

    monkeypatch.setattr(engine.core.executor.runner, "forward", cramped)
    prompts = [tuple(range(50, 50 + length)) for length in (40, 100, 35)]
    first, error, last = run(
        engine, [Request(input_ids=prompt, max_tokens=5) for prompt in prompts]
    )
    assert "ran out of memory on its own" in str(error)
    assert [first, last] == [Reference(tiny).greedy(prompt, 5) for prompt in prompts[::2]]


@pytest.mark.kernel
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "codegen", "gemma2", "gpt_neox"])
def test_a_decode_forward_reads_nothing_on_the_host(model_type, tmp_path, start_engine):
    runner = start_engine(save_tiny(tmp_path, model_type)).core.executor.runner
    batch = packed([chunk(0, 1, 1, [0])], runner.loaded.device, 4, runner.cache.scratch_block)
    assert host_reads(lambda: runner.call_model(batch)) == set()
    assert "decode" in runner.graphs
    for read in (lambda x: x.sum().item(), torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0]):
        assert host_reads(lambda read=read: read(batch.lengths))


def test_padded_buckets_give_the_same_tokens(tiny, start_engine, solo_runs, monkeypatch):
    change_platform(monkeypatch, "cpu", decode_buckets=PLATFORMS["cuda"].decode_buckets[2:8])
    engine = start_engine(tiny)
    replay, used = engine.core.executor.runner.graphs["decode"].replay, set()
    monkeypatch.setattr(
        engine.core.executor.runner.graphs["decode"],
        "replay",
        lambda bucket, flat: used.add(bucket) or replay(bucket, flat),
    )
    assert ids(complete(engine, mixed_requests())) == solo_runs
    assert len(used) > 2


def test_the_step_that_sizes_a_gpus_cache_runs(tiny, start_engine):
    runner, inputs = start_engine(tiny).core.executor.runner, largest_step(300, 140, 128)
    with torch.no_grad():
        assert (len(inputs.token_ids), len(runner.forward(inputs))) == (300, 140)
