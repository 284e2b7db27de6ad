"""Models whose attention is chosen by an indexer, far past its budget, against transformers."""

from dataclasses import replace

import pytest
import torch

from tests.engine.test_loop import ids
from tests.support.greedy import random_ids, require_transformers
from tests.support.loras import peft_reference, save_lora
from tests.support.platforms import add_kernels, change_platform
from tests.support.reference import Reference
from tests.support.sparse import FAMILIES, SPARSE, save_sparse
from tests.support.tiny import save_tiny
from triton_lm.api.request import Request
from triton_lm.executor.cache_spec import CacheConfig, PagedSpec
from triton_lm.executor.runners.layer_groups import in_groups
from triton_lm.executor.runners.sparse.places import Places
from triton_lm.executor.runners.sparse.step import Step
from triton_lm.frontend.engine import complete
from triton_lm.kernels.reference import sparse
from triton_lm.quantization.precision import TRAITS


@pytest.fixture
def few_buckets(monkeypatch):
    change_platform(monkeypatch, "cpu", decode_buckets=(9,))


def errors(engine, reference, prompts, count=6, **options):
    """Of each log-probability, in the prompts and the answers."""
    options = {"ignore_eos": True, "return_prompt_log_probs": True, **options}
    requests = [Request(input_ids=prompt, max_tokens=count, **options) for prompt in prompts]
    found = []
    for prompt, (output,) in zip(prompts, complete(engine, requests), strict=True):
        tokens = output.prompt[1:] + output.tokens
        expected = reference.chosen(prompt[:1], [token.id for token in tokens])
        found.append(torch.tensor([token.log_prob for token in tokens]) - torch.tensor(expected))
    return torch.cat(found).abs()


@pytest.mark.parametrize("name", sorted(SPARSE.keys() - FAMILIES))
def test_a_batch_equals_transformers(name, tmp_path, start_engine):
    checkpoint = save_sparse(tmp_path, name)
    engine = start_engine(checkpoint, max_batch_tokens=27)
    assert engine.core.executor.info.fallbacks == []
    prompts = [random_ids(length, seed=length) for length in (3, 90, 41)]
    assert errors(engine, Reference(checkpoint), prompts).max() < 1e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_long_requests_equal_transformers_with_preemption_reuse_and_beams(
    name, tmp_path, start_engine, monkeypatch
):
    checkpoint = save_sparse(tmp_path, name)
    reference = Reference(checkpoint)
    change_platform(monkeypatch, "cpu", mixed_buckets=(48,))
    settings = {"max_batch_tokens": 70, "max_sequences": 8, "overlap": "on"}
    sizes = start_engine(checkpoint, eager=True, **settings).core.executor.info.cache
    assert bool(sizes.windows) == (name != "deepseek_v32")  # for the states of open groups
    room = replace(sizes, num_blocks=sizes.blocks_for(300)).size
    engine = start_engine(checkpoint, kv_cache_memory=str(room), **settings)
    assert engine.core.executor.info.fallbacks == []
    assert sizes.num_states or list(engine.core.executor.runner.graphs) == ["decode", "mixed"]

    prompts = [random_ids(length, seed=length) for length in (200, 9, 25, 14, 13, 61, 10, 11)]
    require_transformers(engine, reference, prompts, 30)
    assert engine.core.scheduler.preemptions

    document = random_ids(150)  # what is reused of it ends within a group of 32
    complete(engine, [Request(input_ids=document, max_tokens=1)])
    reused = engine.core.scheduler.reused_tokens
    prompt = [*document, 7, 8, 9]
    searched = ids(complete(engine, [Request(input_ids=prompt, max_tokens=12, beam_width=2)]))
    assert searched[0][0] == reference.greedy(prompt, 12, num_beams=2)
    assert engine.core.scheduler.reused_tokens - reused >= (128 if sizes.num_states else 144)
    assert engine.core.scheduler.cache.blocks.in_use == 0


@pytest.mark.parametrize("name", ["deepseek_v4", "qwen4_moe_text"])  # the second has n-grams
def test_drafts_are_taken_back_across_the_ends_of_groups(name, tmp_path, start_engine, monkeypatch):
    checkpoint = save_sparse(tmp_path, name)
    prompt = random_ids(50)
    request = Request(input_ids=prompt, max_tokens=50, ignore_eos=True)
    right = prompt + Reference(checkpoint).greedy(prompt, 50, eos_token_id=None)
    guessed = [7 if position % 5 == 0 else token for position, token in enumerate(right)]

    def propose(self, tokens, most):
        return guessed[len(tokens) :][:most]

    monkeypatch.setattr("triton_lm.engine.drafts.lookup._NgramIndex.propose", propose)
    engine = start_engine(checkpoint)
    assert ids(complete(engine, [request])) == [[right[50:]]]
    assert engine.core.speculation.proposed > engine.core.speculation.accepted > 20
    assert engine.core.executor.runner.graphs


@pytest.mark.parametrize(("name", "precision"), [("deepseek_v32", "int8"), ("deepseek_v4", "bf16")])
def test_narrow_weights_and_a_narrow_cache_keep_the_kernels(
    name, precision, tmp_path, start_engine
):
    checkpoint = save_sparse(tmp_path, name, budget=64)
    engine = start_engine(checkpoint, precision=precision)
    assert engine.core.executor.info.fallbacks == []
    error = errors(engine, Reference(checkpoint), [random_ids(300)]).mean()
    assert error < TRAITS[precision].bounds[0]


@pytest.mark.parametrize(("target", "width"), [("wk", 32 + 8), ("kv_b_proj", 4 * (16 + 16))])
def test_only_latents_are_cached_unless_a_lora_changes_their_expansion(
    target, width, tmp_path, start_engine
):
    checkpoint = save_sparse(tmp_path / "base", "deepseek_v32")
    lora = save_lora(checkpoint, tmp_path / "a", target_modules=[target, "weights_proj"])
    engine = start_engine(checkpoint, lora=(lora,), eager=True)
    sizes = [spec.block_bytes // (16 * 4) for spec in engine.core.executor.info.cache.specs]
    assert sizes == [16, width] * 2
    reference = peft_reference(checkpoint, lora)
    assert errors(engine, reference, [random_ids(70)], lora_name="a").max() < 1e-3


@pytest.mark.parametrize("cards", [1, 2, 8])
def test_deepseek_v4_frees_the_states_of_closed_groups_on_any_number_of_cards(cards):
    # The numbers in a block and the window, for each part of a published layer's cache.
    recent = (16 * 512, 128)
    heavy = [(16 * 1024, 128), (512, 0), recent]
    indexed = [(16 * 2048, 8), (4 * 512, 0), (16 * 512, 8), (4 * 128, 0), recent]
    specs = [
        PagedSpec(f"cuda:{i * cards // 43}", 2 * numbers, window=window)
        for i in range(43)
        for numbers, window in (indexed if i % 2 else heavy)
    ]
    cache = CacheConfig(tuple(in_groups(specs, 131072)), 1)
    if_all_were_kept = 131072 / 16 * sum(spec.block_bytes for spec in specs)
    assert cache.blocks_for(131072) * cache.size < if_all_were_kept / 4


def with_wrong_weights(monkeypatch):
    choose = Step._choose
    monkeypatch.setattr(Step, "_choose", lambda self, x, budget: choose(self, x.abs(), budget))


def with_wrong_groups_past_the_self_check(monkeypatch):
    groups = Places.groups
    wrong = lambda self, layer, rate: groups(self, layer, rate) * (1 if rate < 128 else -1)  # noqa: E731
    monkeypatch.setattr(Places, "groups", wrong)


@pytest.mark.parametrize(
    ("name", "fault", "reason"),
    [
        ("deepseek_v32", with_wrong_weights, "the chosen tokens' scores are off"),
        ("deepseek_v4", with_wrong_groups_past_the_self_check, "over the chosen tokens is off"),
    ],
)
def test_the_load_finds_faults_that_begin_past_a_real_budget(
    name, fault, reason, tmp_path, start_engine, monkeypatch
):
    rates = {"compress_rates": None} if name == "deepseek_v4" else {}  # the published 4 and 128
    checkpoint = save_sparse(tmp_path, name, budget=2048, **rates)
    fault(monkeypatch)
    executor = start_engine(checkpoint, eager=True).core.executor
    assert executor.runner.name == "fallback"
    assert reason in executor.info.fallbacks[0]


def choose_the_first(q, weights, keys, budget, most):
    return sparse.choose(q, weights * 0, keys, budget, most)


def attend_to_the_first(q, spans, scale, sinks):
    spans = [span._replace(counts=span.counts.clamp(max=100)) for span in spans]
    return sparse.attend(q, spans, scale, sinks)


@pytest.mark.parametrize("wrong", [{"choose": choose_the_first}, {"attend": attend_to_the_first}])
def test_a_kernel_that_is_wrong_only_in_long_contexts_is_dropped(
    wrong, tmp_path, start_engine, monkeypatch
):
    add_kernels(monkeypatch, "cpu", sparse=sparse.KERNELS._replace(**wrong))
    checkpoint = save_sparse(tmp_path, "deepseek_v32", budget=200)
    engine = start_engine(checkpoint)
    (reason,) = engine.core.executor.info.fallbacks
    assert reason.startswith("serving without the sparse kernel")
    assert errors(engine, Reference(checkpoint), [random_ids(260)]).max() < 1e-3


def test_an_indexer_of_another_kind_is_not_skipped(tmp_path, start_engine):
    """MiniMax M3 chooses blocks for each head. The self-check's tokens fit in those it takes."""
    checkpoint = save_tiny(
        tmp_path,
        "minimax_m3_vl_text",
        layer_types=["full_attention", "indexed_attention"],
        index_n_heads=2,
        index_head_dim=16,
        index_block_size=8,
        index_topk_blocks=6,
    )
    engine = start_engine(checkpoint, eager=True)
    assert "its indexer chooses tokens in a way" in engine.core.executor.info.fallbacks[0]
    assert errors(engine, Reference(checkpoint), [random_ids(110)]).max() < 1e-3
