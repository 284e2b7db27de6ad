"""The CUDA attention kernels against the reference, and against the definition."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.attention import DECODE_STEP, MIXED_STEP, VARIANTS, Case
from tests.support.cuda import DEVICE, HALVES, T4, as_on, recorded_launches
from tests.support.steps import chunk, packed
from tests.support.two_way import TWO_WAY, TwoWayCase
from triton_lm.kernels.cuda import attention as cuda
from triton_lm.kernels.paged import AttentionLayer
from triton_lm.kernels.reference import attention as reference

pytestmark = pytest.mark.kernel
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("seed", range(10))
def test_ragged_batches_equal_the_reference(seed, dtype):
    case = Case(seed, [64, 80, 96, 128, 256][seed % 5], dtype, DEVICE)
    assert_close(case.run(cuda.attend), case.run(reference.attend), atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("shapes", [[(0, 37), (50, 1), (20, 3)], [(70, 1), (0, 1)]])
def test_the_tiles_of_a_card_without_tensor_cores(shapes):
    case = Case(1, 80, torch.float16, DEVICE, shapes=shapes)
    with as_on(T4._replace(multiprocessors=4)):
        assert_close(case.run(cuda.attend), case.expected(), atol=4e-3, rtol=0)


@pytest.mark.parametrize("shapes", [MIXED_STEP, DECODE_STEP])
@pytest.mark.parametrize("variant", VARIANTS)
def test_alibi_and_chunks_equal_the_definition(variant, shapes):
    case = Case(1, 16, device=DEVICE, shapes=shapes, heads=(2, 3)).vary(**VARIANTS[variant])
    assert_close(case.run(cuda.attend), case.expected(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("variant", TWO_WAY)
def test_two_way_attention_equals_torchs_with_a_mask(variant):
    case = TwoWayCase(**TWO_WAY[variant], device=DEVICE)
    assert_close(case.run(cuda.attend), case.expected(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("shapes", [[(30, 5), (0, 9)], [(70, 1)]])
@pytest.mark.parametrize(
    ("size", "dtype"), [(512, torch.float32), (512, torch.float16), (576, torch.float16)]
)
def test_wide_heads_equal_the_definition(size, dtype, shapes):
    case = Case(1 if size == 512 else 0, size, dtype, DEVICE, shapes=shapes, heads=(1, 10))
    if size > 512 and cuda.kernel_for(case.layer) is reference.attend and DEVICE == "cuda":
        pytest.skip("this card has no room for it")
    assert cuda.kernel_for(case.layer) is cuda.attend
    assert_close(case.run(cuda.attend), case.expected(), atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("seed", range(6))
def test_long_contexts_at_small_batch_are_split(seed):
    case = Case(seed, 64, device=DEVICE, shapes=[(700, 1), (0, 1)])
    assert cuda.count_splits(case.layer, 2) > 1
    assert_close(case.run(cuda.attend), case.expected(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("heads", [(1, 19), (2, 4)])
def test_a_decode_step_of_many_sequences(heads):
    count = 140 if DEVICE == "cuda" else 5
    case = Case(1, 64, device=DEVICE, shapes=[(n * 37 % 150, 1) for n in range(count)], heads=heads)
    assert cuda.count_splits(case.layer, count) == 1
    assert_close(case.run(cuda.attend), case.expected(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "is_two_way"),
    [(32, 8, 128, False), (7, 1, 24, True), (7, 1, 24, False), (32, 32, 80, False)],
)
def test_the_steps_run_at_load_compile_every_variant_that_traffic_can_need(
    heads, kv_heads, size, is_two_way
):
    def variants(steps=None):
        def new(count, tokens):
            return torch.empty(1, count, tokens, size, device="meta")

        layer = AttentionLayer(new(heads, 1), new(kv_heads, 1), new(kv_heads, 1), 1.0)
        layer.is_two_way = is_two_way
        # Groups of layers get their shared blocks only after the steps at load.
        shared = torch.empty(2, 3 * layer.block_bytes, dtype=torch.uint8, device="meta")
        layer.allocate(1)
        if steps:
            layer.place(shared[:, layer.block_bytes : 2 * layer.block_bytes])
        with recorded_launches() as launches:
            for sequences, each in steps or cuda.variant_steps(layer):
                batch = packed([chunk(0, each, 1, [0] * 3)] * sequences, "meta")
                k = new(kv_heads, sequences * each)
                cuda.attend(new(heads, sequences * each), k, k, layer, batch)
        return {launch.variant for launch in launches}

    assert variants([(n, each) for n in range(1, 300, 7) for each in (1, 2, 33)]) == variants()


def test_blocks_beyond_32_bit_offsets():
    case = Case(1, 256, torch.float16, DEVICE, shapes=[(0, 20)])
    layer, expected = case.layer, case.expected()
    shift = 2**31 // layer.keys[0].numel() + 1
    layer.allocate(shift + len(layer.keys))  # only the blocks written to take memory on the CPU
    case.batch.block_tables.add_(shift)
    case.batch.slot_mapping.add_(shift * 16)
    assert_close(case.run(cuda.attend), expected, atol=4e-3, rtol=0)
