"""The CUDA kernels of sparse attention."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.cuda.test_meta_device import META, Operations, on_meta  # noqa: F401
from tests.engine.test_loop import ids
from tests.support.cuda import DEVICE, HALVES, recorded_launches
from tests.support.platforms import change_platform
from tests.support.reference import Reference
from tests.support.sparse import (
    ATTENTIONS,
    FAMILIES,
    check_attend,
    check_choose,
    random_span,
    save_sparse,
)
from tests.support.steps import chunk, packed
from triton_lm.api.request import Request
from triton_lm.devices.recorder import host_reads
from triton_lm.frontend.engine import complete
from triton_lm.kernels.cuda import sparse
from triton_lm.kernels.reference import sparse as reference
from triton_lm.layers.expert_stacks import recordable_experts

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize(("dtype", "rate"), [(torch.float32, 1), (HALVES[-1], 4)])
def test_the_best_keys_are_chosen_and_the_earliest_of_equal_ones(dtype, rate):
    check_choose(sparse.choose, dtype, DEVICE, rate=rate)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_over_spans_is_one_softmax(name):
    check_attend(sparse.attend, name, torch.float32, DEVICE)


def test_one_token_is_split_among_programs():
    check_attend(sparse.attend, "compressed", HALVES[-1], DEVICE, lengths=[200])


def test_scores_are_held_for_a_few_tokens_at_a_time(monkeypatch):
    monkeypatch.setattr(sparse, "_SCORES_AT_ONCE", 1)
    span, _ = random_span([30] * 18, (1, 16), torch.float32, DEVICE)
    q, weights = torch.randn(18, 9, 16, device=DEVICE), torch.randn(18, 9, device=DEVICE)
    arguments = q, weights, span, 5, 30
    assert torch.equal(sparse.choose(*arguments), reference.choose(*arguments))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not op.is_view:
            self.size = max(self.size, result.nbytes)
        return result


def test_the_reference_holds_few_scores_at_a_long_context():
    span, _ = random_span([1 << 17], (1, 2), torch.float32, "cpu")
    span = span.of_tokens(torch.zeros(4, dtype=torch.int64))
    with LargestTensor() as largest:
        reference.choose(torch.randn(4, 64, 2), torch.randn(4, 64), span, 2048, 1 << 17)
    assert largest.size <= 64 << 20  # half of all


@pytest.mark.parametrize("name", [*FAMILIES, "qwen4_moe_text"])
def test_a_step_launches_the_same_at_any_length_and_reads_nothing_back(
    name,
    tmp_path,
    on_meta,  # noqa: F811
    monkeypatch,
):
    context = 1 << 17
    only_attention = {"layer_types": ["indexed_attention"] * 2} if name == "qwen4_text" else {}
    checkpoint = save_sparse(
        tmp_path, name, 2048, max_position_embeddings=context, **only_attention
    )
    monkeypatch.setattr("triton_lm.executor.runners.layer_groups._MOST_GROUPS", 0)
    runner = on_meta(checkpoint, "bf16")
    for latent in runner._latents.values():
        vars(latent).update({name: matrix.to(META) for name, matrix in vars(latent).items()})

    def launches_up_to(end):
        batch = packed([chunk(end - 2048, end, 1, range(end // 16)), chunk(3, 4, 1, [0])], META)
        with (
            torch.no_grad(),
            recordable_experts(runner.loaded.model, [4]),
            recorded_launches() as launches,
            Operations() as done,
            LargestTensor() as largest,
        ):
            assert not host_reads(lambda: runner.call_model(batch))
        assert not done.on_cpu
        assert largest.size <= 256 << 20  # all scores of DeepSeek V3.2 would take 1 GiB
        return [launch.variant for launch in launches], done.counts

    variants, counts = launches_up_to(context)
    assert {"score_keys", "take_best", "attend_span"} < {variant[0] for variant in variants}
    assert launches_up_to(2048) == (variants, counts)


def test_the_kernels_drive_a_whole_model_to_the_same_tokens(tmp_path, start_engine, monkeypatch):
    if DEVICE == "cpu":
        kernels = {"sparse": sparse.KERNELS}
        change_platform(monkeypatch, "cpu", kernels=lambda *_: {**kernels}, decode_buckets=())
    only = {"num_hidden_layers": 1, "layer_types": ["compressed_sparse_attention"]}
    checkpoint = save_sparse(tmp_path, "deepseek_v4", **only)
    engine = start_engine(checkpoint)
    assert engine.core.executor.info.fallbacks == []
    prompt = list(range(20, 50))
    assert ids(complete(engine, [Request(input_ids=prompt, max_tokens=4)])) == [
        [Reference(checkpoint).greedy(prompt, 4)]
    ]
