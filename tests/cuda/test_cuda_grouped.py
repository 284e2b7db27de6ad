"""The products of 4-bit and FP8 codes, dense and for experts, against exact arithmetic."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from accelerate.hooks import attach_execution_device_hook

from tests.support.cuda import (
    ADA,
    DEVICE,
    H100,
    HALVES,
    T4,
    as_on,
    interpreted_as,
    recorded_launches,
)
from tests.support.grouped import FORMATS, random_grouped
from triton_lm.kernels.cuda import codes, experts, launch, tiles
from triton_lm.kernels.cuda import matrix as cuda
from triton_lm.kernels.cuda.experts import PackedStack
from triton_lm.kernels.cuda.grouped import PackedMatrix
from triton_lm.kernels.reference.matrix import FloatMatrix
from triton_lm.layers.edits import Edits
from triton_lm.layers.linear import Linear
from triton_lm.loading.repack import repack

pytestmark = pytest.mark.kernel
DTYPES = HALVES if DEVICE == "cuda" else [torch.float16, torch.bfloat16]
with_fp8 = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="it needs FP8"
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(dtype, *shape):
    return torch.randn(shape).to(DEVICE, dtype)


def exact(x, matrix):
    return x.double() @ matrix.dense(torch.float32).double().T


def assert_close(got, expected):
    assert got.shape == expected.shape
    assert (got - expected).abs().max() <= 2 * torch.finfo(got.dtype).eps * expected.abs().max()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gpu", [H100, ADA])
@pytest.mark.parametrize("name", FORMATS)
def test_each_weight_is_decoded_to_its_value(name, gpu, dtype, monkeypatch):
    monkeypatch.setattr(codes, "_PACKED_AT_ONCE", 1200)  # three rows
    plain = random_grouped(name, 7, 300, DEVICE)
    expected = plain.dense(torch.float32)
    with interpreted_as(gpu):
        packed = PackedMatrix(plain, dtype)
        decoded = packed.product.on_cublas(torch.eye(300, dtype=dtype, device=DEVICE), None).T
    rounding = torch.finfo(dtype)
    for got in (decoded.float(), packed.unpack().dense(torch.float32)):
        torch.testing.assert_close(got, expected, rtol=2 * rounding.eps, atol=rounding.tiny / 256)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "gpu", "tokens", "outputs", "inputs"),
    [
        ("int4", H100, 1, 70, 1100),  # the sum is split
        ("GPTQ with desc_act", ADA, 17, 9, 300),
        ("nf4", H100, 130, 9, 200),
        ("NVFP4", ADA, 40, 3, 48),
        ("FP8 in blocks", H100, 5, 9, 256),
        ("MXFP4", T4, 2, 9, 640),
        ("AWQ", T4, 9, 17, 256),
        ("int8", T4, 17, 37, 72),  # on cuBLAS, in three parts
    ],
)
def test_products_equal_the_reference(name, gpu, tokens, outputs, inputs, dtype, monkeypatch):
    monkeypatch.setattr(tiles, "_MOST_DEQUANTIZED", 1)
    plain = random_grouped(name, outputs, inputs, DEVICE)
    x = randn(dtype, 1, tokens, inputs)
    bias = randn(dtype, outputs)
    with interpreted_as(gpu):
        packed = PackedMatrix(plain, dtype)
        assert_close(packed.forward(x, bias), exact(x, plain) + bias)
        assert packed.forward(x[:, :0], bias).shape == (1, 0, outputs)
    assert not packed.product.arrivals.any()


@pytest.mark.parametrize("name", ["MXFP4", "FP8 in blocks"])
def test_scales_beyond_fp16s_range_keep_their_precision(name):
    plain = random_grouped(name, 9, 256, DEVICE)
    plain.scales.data *= 2.0**-16
    x = 1000 * randn(torch.float16, 2, 256)
    assert_close(PackedMatrix(plain, x.dtype).forward(x, None), exact(x, plain))


def through_fp8(x):
    scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-30) / 448
    return (x * (1 / scales)).to(torch.float8_e4m3fn).float() * scales


@with_fp8
@pytest.mark.parametrize(
    ("name", "gpu", "dtype"),
    [
        ("FP8", H100, torch.bfloat16),  # on torch's product
        ("FP8", ADA, torch.float16),
        ("FP8 in blocks", H100, torch.bfloat16),
    ],
)
def test_large_steps_round_each_token_to_fp8_by_itself(name, gpu, dtype):
    plain = random_grouped(name, 16, 200, DEVICE)
    x = randn(dtype, 129, 200)
    x[1] *= 1000
    x[2] = 0
    x[3] = torch.nan
    others = [0, 2, *range(4, 129)]
    with interpreted_as(gpu):
        packed = PackedMatrix(plain, dtype)
        packed.product.uses_fp8 = True
        large = packed.forward(x, None)
        small = packed.forward(x[4:], None)
    assert_close(large[others], exact(through_fp8(x[others]), plain))
    assert_close(small, exact(x[4:], plain))


@pytest.mark.parametrize(
    ("name", "gpu", "expected"),
    [("FP8", H100, True), ("FP8", launch.Gpu(86, 4), False), ("E5M2", H100, False)],
)
def test_fp8_arithmetic_needs_the_card_and_the_format(name, gpu, expected):
    with as_on(gpu):
        packed = PackedMatrix(random_grouped(name, 16, 128, "meta"), torch.bfloat16)
        assert packed.product.fits_fp8 == expected


@pytest.mark.parametrize(
    ("names", "gpu", "tokens", "inputs"),
    [
        (["MXFP4"] * 3, H100, 1, 1100),  # the sums are split
        (["AWQ", "GPTQ with desc_act", "GPTQ with desc_act"], ADA, 5, 200),
        (["nf4"] * 9, H100, 30, 64),  # the first expert fills several tiles
        (["int8"] * 3, T4, 2, 64),
        pytest.param(["FP8 in blocks"] * 2, ADA, 43, 256, marks=with_fp8),
    ],
)
def test_each_choice_gets_its_experts_product(names, gpu, tokens, inputs, monkeypatch):
    monkeypatch.setattr(experts, "_CHOICES", 32)
    plain = [random_grouped(name, 9, inputs, DEVICE) for name in names]
    x = randn(torch.float16, tokens, inputs)
    bias = randn(x.dtype, len(plain), 9)
    choices = torch.randint(1, len(plain), (tokens, 3), device=DEVICE)
    choices[:, 1] = 0
    choices[-1, 2] = len(plain)  # another rank's
    weights = randn(torch.float32, tokens, 3)
    with interpreted_as(gpu):
        stack = PackedStack(plain, x.dtype)
        in_fp8 = cuda.use_fp8(stack, True)
        routes = stack.route(choices)
        rows = stack.forward(x, bias, routes)
        rows[-1] = torch.nan
        mixed = stack.mix(rows, weights, routes)
    x = through_fp8(x) if in_fp8 else x
    by_expert = [exact(x, matrix) + bias[i] for i, matrix in enumerate(plain)]
    by_expert = torch.stack([*by_expert, torch.zeros_like(by_expert[0])], 1)
    expected = by_expert[torch.arange(tokens)[:, None], choices]
    assert_close(rows[:-1], expected.flatten(0, 1)[:-1])
    assert_close(mixed, (expected * weights[..., None]).sum(1))


@pytest.mark.parametrize("gpu", [H100, T4])
@pytest.mark.parametrize("name", ["GPTQ with desc_act", "FP8 in blocks"])
def test_the_load_runs_every_variant_that_traffic_can_need(name, gpu, monkeypatch):
    monkeypatch.setattr(cuda, "_activations", lambda n, *_: x[:n])
    monkeypatch.setattr(cuda, "_require_close", lambda *_: None)
    x = torch.empty(1000, 4096, dtype=torch.float16, device="meta")
    plain = random_grouped(name, 1024, 4096, "meta")
    choices = x[:, :2].long()
    with recorded_launches(gpu) as at_load:
        packed = cuda._checked(PackedMatrix(plain, x.dtype), plain, x.dtype, cuda.VARIANT_TOKENS)
        stack = cuda.stack([plain] * 5, x.dtype)
        cuda.use_fp8(torch.nn.ModuleList([packed, stack]), True)
    with recorded_launches(gpu) as in_traffic:
        for count in (*range(1, 20), *range(20, 600, 19)):
            packed.forward(x[:count], x[0, :1024])
            stack.forward(x[:count], x[:5, :1024], stack.route(choices[:count]))
    assert {each.variant for each in in_traffic} <= {each.variant for each in at_load}


def test_a_wrong_product_fails_the_load(monkeypatch):
    plain = [random_grouped("int4", 8, 64, DEVICE) for _ in range(2)]
    for kind in (PackedMatrix, PackedStack):
        wrong = lambda self, x, *rest, real=kind.forward: real(self, x, *rest) * (len(x) != 9)  # noqa: E731
        monkeypatch.setattr(kind, "forward", wrong)
    with pytest.raises(ValueError, match="differs from the reference for 9 tokens"):
        cuda.pack(plain[0], torch.float16)
    with pytest.raises(ValueError, match="differs from the reference for 9 tokens"):
        cuda.stack(plain, torch.float16)


def test_packing_frees_each_hooked_matrix_at_once_and_the_layer_still_shows_its_device(monkeypatch):
    """On several GPUs, accelerate may have hooked every module that has weights."""
    monkeypatch.setattr("triton_lm.loading.repack.is_offloaded", lambda _: False)  # `meta` is a GPU
    layers = [Linear(random_grouped("int4", 8, 64, "meta"), None, torch.float16) for _ in "ab"]
    model = torch.nn.Sequential(*layers)
    model.get_input_embeddings = lambda: None
    attach_execution_device_hook(model, "meta")
    plain = [weakref.ref(layer.matrix) for layer in layers]
    held = []

    def matmul(matrix, dtype):
        held.append(sum(each() is not None for each in plain))
        return PackedMatrix(matrix, dtype)

    repack(SimpleNamespace(model=model, kernels=SimpleNamespace(matmul=matmul)), Edits())
    assert held == [2, 1]
    assert (layers[0].weight.device.type, layers[0].weight.dtype) == ("meta", torch.float16)


def test_what_no_kernel_covers_is_left_alone():
    int4, nf4 = (random_grouped(name, 8, 64, DEVICE) for name in ("int4", "nf4"))
    assert cuda.pack(int4, torch.float32) is int4
    assert cuda.stack([int4], torch.float32) is None
    assert cuda.stack([int4, nf4], torch.float16) is None
    assert cuda.stack([FloatMatrix(int4.dense(torch.float16))], torch.float16) is None
