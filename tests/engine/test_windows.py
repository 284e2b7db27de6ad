"""Sliding-window layers free the blocks behind their window, and still equal transformers."""

from dataclasses import replace

import pytest

from tests.engine.test_loop import ids
from tests.support.greedy import random_ids, require_transformers
from tests.support.reference import Reference
from tests.support.tiny import save_tiny
from triton_lm.api.request import Request
from triton_lm.executor.cache_spec import CacheConfig, PagedSpec
from triton_lm.executor.runners.layer_groups import in_groups
from triton_lm.frontend.engine import complete

FIVE_TO_ONE = {
    "num_hidden_layers": 6,
    "layer_types": 5 * ["sliding_attention"] + ["full_attention"],
}
MODELS = {
    "gemma3_text": FIVE_TO_ONE,
    # Its blocks differ in size between the two kinds of layer.
    "gemma4_text": FIVE_TO_ONE | {"global_head_dim": 32, "hidden_size_per_layer_input": 0},
    "gpt_oss": {},
    "mistral": {},  # every layer has a window
}


def save(folder, name, context=512):
    return save_tiny(
        folder, name, sliding_window=20, max_position_embeddings=context, **MODELS[name]
    )


@pytest.mark.parametrize("name", MODELS)
def test_long_requests_equal_transformers_with_preemption_reuse_and_beams(
    name, tmp_path, start_engine
):
    checkpoint = save(tmp_path, name)
    reference = Reference(checkpoint)
    sizes = start_engine(checkpoint, eager=True).core.executor.info.cache
    assert sizes.windows
    room = replace(sizes, num_blocks=sizes.blocks_for(512)).size
    engine = start_engine(checkpoint, kv_cache_memory=str(room), max_batch_tokens=70, overlap="on")
    assert engine.core.executor.info.fallbacks == []
    assert engine.core.executor.runner.graphs

    prompts = [random_ids(length, seed=length) for length in (300, 9, 25, 14, 13, 12, 130, 10, 11)]
    require_transformers(engine, reference, prompts, 30)
    assert engine.core.scheduler.preemptions

    document = random_ids(330)
    complete(engine, [Request(input_ids=document, max_tokens=1)])
    reused = engine.core.scheduler.reused_tokens
    prompt = [*document, 7, 8, 9]
    searched = ids(complete(engine, [Request(input_ids=prompt, max_tokens=20, beam_width=2)]))
    assert searched[0][0] == reference.greedy(prompt, 20, num_beams=2)
    assert engine.core.scheduler.reused_tokens - reused >= 320
    assert engine.core.scheduler.cache.blocks.in_use == 0


def test_a_gemma_holds_four_times_the_long_requests_and_keeps_its_context(tmp_path, start_engine):
    token_bytes = 6 * 2 * 2 * 16 * 4  # layers, keys and values, heads, their size, fp32
    engine = start_engine(
        save(tmp_path, "gemma3_text", context=4096),
        kv_cache_memory=str(2048 * token_bytes),  # for one such request, if nothing were freed
        max_batch_tokens=512,
    )
    assert engine.core.context == 4096
    scheduler = engine.core.scheduler
    prompts = [random_ids(2000, seed) for seed in range(4)]
    requests = [Request(input_ids=prompt, max_tokens=48, ignore_eos=True) for prompt in prompts]
    prefilled = []
    schedule = scheduler.schedule

    def counted():
        prefilled.append(sum(sequence.is_prefilled for sequence in scheduler.running))
        return schedule()

    scheduler.schedule = counted
    complete(engine, requests)
    assert (max(prefilled), scheduler.preemptions) == (4, 0)


def test_a_draft_model_with_windows_keeps_guessing_right(tmp_path, start_engine, monkeypatch):
    checkpoint = save(tmp_path, "gemma3_text")
    engine = start_engine(checkpoint, draft_model=checkpoint, draft_precision="fp32")
    del engine.core.speculation.proposers[0]  # the lookup, which would come first
    (drafter,) = engine.core.speculation.proposers
    monkeypatch.setattr(drafter.policy, "is_worth", lambda survivals: True)
    monkeypatch.setattr(drafter.policy, "may_prefill", lambda *sizes: True)
    prompt = random_ids(300)
    ((new,),) = ids(complete(engine, [Request(input_ids=prompt, max_tokens=80, ignore_eos=True)]))
    assert new == Reference(checkpoint).log_probs(prompt + new[:-1], last=80).argmax(-1).tolist()
    assert (drafter.accepted > 20, drafter.rejected) == (True, 0)


def layers(count, period, window=1024, windowed_bytes=1, devices=1):
    """Every `period`-th layer keeps the whole context."""
    return [
        PagedSpec(f"cuda:{i * devices // count}", 1)
        if (i + 1) % period == 0
        else PagedSpec(f"cuda:{i * devices // count}", windowed_bytes, window=window)
        for i in range(count)
    ]


@pytest.mark.parametrize(
    "specs",
    [layers(26, 6), layers(34, 6), layers(62, 6), layers(62, 6, devices=2), layers(60, 6, 1024, 2)],
    ids=["Gemma 3 1B", "4B", "27B", "27B on two cards", "Gemma 4 31B"],
)
def test_published_shapes_take_a_quarter_for_a_long_request_and_little_more_for_a_short_one(specs):
    cache = CacheConfig(tuple(in_groups(specs, 131072)), 1)
    block_of_all_layers = sum(spec.block_bytes for spec in specs)
    assert cache.blocks_for(32768) * cache.size <= 32768 / 16 * block_of_all_layers / 4
    assert cache.blocks_for(16) * cache.size <= 1.15 * block_of_all_layers


def test_layers_stay_one_group_where_groups_would_gain_little():
    few_windows = [PagedSpec("cpu", 1)] * 20 + [PagedSpec("cpu", 1, window=1024)] * 4
    for specs, context in ((few_windows, 32768), (layers(26, 6), 1100)):
        assert CacheConfig(tuple(in_groups(specs, context)), 1).windows is None


@pytest.mark.parametrize("period", [6, 99])
def test_the_longest_sequence_is_the_longest_that_fits(period):
    specs = tuple(in_groups(layers(12, period, window=40), 4096))
    for num_blocks in range(6, 120):
        cache = CacheConfig(specs, num_blocks)
        longest = min(cache.longest_sequence, 4096)
        assert cache.blocks_for(longest) <= num_blocks
        assert longest == 4096 or cache.blocks_for(longest + 1) > num_blocks


def test_graphs_keep_room_only_for_tables_that_the_cache_can_fill(tmp_path, start_engine):
    """Llama 4 states a context of ten million tokens."""
    checkpoint = save(tmp_path, "gemma3_text", context=10 << 20)
    engine = start_engine(checkpoint, kv_cache_memory="400KiB")
    (buffer,) = engine.core.executor.runner.graphs["decode"]._inputs
    assert buffer.nbytes < 1 << 20
    prompt = random_ids(engine.core.context - 4)
    ((new,),) = ids(complete(engine, [Request(input_ids=prompt, max_tokens=4, ignore_eos=True)]))
    assert new == Reference(checkpoint).log_probs(prompt + new[:-1], last=4).argmax(-1).tolist()
