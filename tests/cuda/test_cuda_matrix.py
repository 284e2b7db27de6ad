"""The CUDA products against exact arithmetic on the same weights."""

import pytest
import torch

from tests.support.cuda import DEVICE, H100, HALVES, T4, as_on, recorded_launches
from triton_lm.kernels.cuda import int8 as cuda
from triton_lm.kernels.cuda import tiles
from triton_lm.kernels.cuda.matrix import MatvecFloatMatrix, pack
from triton_lm.kernels.reference.matrix import FloatMatrix, Int8Matrix

pytestmark = pytest.mark.kernel


def random_matrix(outputs, inputs, grouped, dtype):
    """Every code occurs. Row scales are fp32, as bitsandbytes' are."""
    torch.manual_seed(0)
    shape = (outputs, -(-inputs // 64), 64) if grouped else (outputs, 1, inputs)
    codes = torch.randint(-128, 128, shape, dtype=torch.int8)
    scales = (torch.rand(*shape[:2], 1) + 0.1) / 100
    return Int8Matrix(codes, scales.to(dtype) if grouped else scales, inputs).to(DEVICE)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"),
    [(1, 9, 4200), (1, 70, 72), (5, 130, 1100), (23, 3, 40), (50, 65, 700), (150, 70, 600)]
    + [(513, 9, 100)]
    + [(n, size, 4096) for n in (1, 7, 300) for size in (4096, 28672) if DEVICE == "cuda"],
)
def test_products_equal_the_reference(dtype, grouped, tokens, outputs, inputs):
    matrix = random_matrix(outputs, inputs, grouped, dtype)
    x, bias = (
        torch.randn(1, tokens, inputs).to(DEVICE, dtype),
        torch.randn(outputs).to(DEVICE, dtype),
    )
    expected = x.double() @ matrix.dense(torch.float32).double().T
    tolerance = 2 * torch.finfo(dtype).eps * expected.abs().max()
    fused = cuda.FusedInt8Matrix(matrix)
    assert (fused.forward(x, bias) - expected - bias).abs().max() <= tolerance
    assert (fused.forward(x, None) - expected).abs().max() <= tolerance
    assert not fused.arrivals.any()


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(("outputs", "inputs"), [(5, 4200), (70, 9)])
def test_one_token_times_floats_that_are_stored_transposed(dtype, outputs, inputs):
    torch.manual_seed(0)
    weight, x, bias = (
        torch.randn(size).to(DEVICE, dtype) for size in ((inputs, outputs), (1, 1, inputs), outputs)
    )
    matrix, expected = pack(FloatMatrix(weight.T), dtype), x.double() @ weight.double() + bias
    assert type(matrix) is MatvecFloatMatrix
    tolerance = max(1e-5, torch.finfo(dtype).eps) * expected.abs().max()
    assert (matrix.forward(x, bias) - expected).abs().max() <= tolerance


@pytest.mark.parametrize(
    ("gpu", "tokens", "kernel"),
    [
        (T4, 1, "matvec_kernel"),
        (T4, 16, "int8_matmul"),
        (T4, 17, "dequantize"),
        (H100, 512, "int8_matmul"),
        (H100, 513, "dequantize"),
    ],
)
def test_products_go_to_cublas_sooner_without_tensor_cores(gpu, tokens, kernel):
    """The matrix is Llama 8B's output layer, which is too large to dequantize at once."""
    codes = torch.empty(128256, 1, 4096, dtype=torch.int8, device="meta")
    with recorded_launches(gpu) as launches:
        fused = cuda.FusedInt8Matrix(Int8Matrix(codes, codes[..., :1].float(), 4096))
        y = fused.forward(codes.new_empty((tokens, 4096), dtype=torch.float16), None)
    assert y.shape == (tokens, 128256)
    (variant,) = {launch.variant for launch in launches}
    assert variant[0] == kernel
    if kernel == "dequantize":
        assert max(launch.args[2].nbytes for launch in launches) <= 512 << 20


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("tokens", [16, 17])
def test_a_t4s_products_equal_the_reference(tokens, grouped, monkeypatch):
    monkeypatch.setattr(tiles, "_MOST_DEQUANTIZED", 16 * 640)  # three parts, the last one short
    matrix = random_matrix(37, 600, grouped, torch.float16)
    x = torch.randn(1, tokens, 600).to(DEVICE, torch.float16)
    bias = torch.randn(37).to(DEVICE, torch.float16)
    expected = x.double() @ matrix.dense(torch.float32).double().T + bias
    with as_on(T4):
        y = cuda.FusedInt8Matrix(matrix).forward(x, bias)
    assert (y - expected).abs().max() <= 2 * torch.finfo(y.dtype).eps * expected.abs().max()


def test_a_long_sum_is_split_and_repeats_exactly():
    fused = cuda.FusedInt8Matrix(random_matrix(20, 2100, False, torch.float16))
    x = torch.randn(3, 2100).to(DEVICE, torch.float16)
    with recorded_launches() as launches:
        fused.forward(x, None)
    assert launches[0].fixed["SPLITS"] > 1
    assert torch.equal(fused.forward(x, None), fused.forward(x, None))


@pytest.mark.parametrize("outputs", [1000, 28672])
def test_the_load_runs_every_variant_that_traffic_can_need(outputs):
    codes = torch.empty(outputs, 1, 4096, dtype=torch.int8, device="meta")
    fused = cuda.FusedInt8Matrix(Int8Matrix(codes, codes[..., :1].float(), 4096))

    def variants(token_counts, bias):
        with recorded_launches() as launches:
            for count in token_counts:
                fused.forward(codes.new_empty((count, 4096), dtype=torch.float16), bias)
        return {each.variant for each in launches}

    bias = codes.new_empty(outputs, dtype=torch.float16)
    assert variants(range(1, 600), bias) == variants(cuda.VARIANT_TOKENS, None)


def test_one_wrong_variant_fails_the_load_and_offloaded_weights_are_left_alone(monkeypatch):
    matrix, real = random_matrix(9, 64, False, torch.float16), cuda.FusedInt8Matrix.forward
    assert type(pack(matrix, torch.float16).unpack()) is Int8Matrix
    assert pack(absent := FloatMatrix(torch.ones(2, 2, device="meta")), torch.float16) is absent
    monkeypatch.setattr(
        cuda.FusedInt8Matrix, "forward", lambda self, x, b: real(self, x, b) * (len(x) != 65)
    )
    with pytest.raises(ValueError, match="differs from the reference for 65 tokens"):
        pack(matrix, torch.float16)
