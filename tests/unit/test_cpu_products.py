"""The CPU's matrix products against torch, for every weight format and instruction set."""

import re
import subprocess

import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.testing import assert_close

from tests.support.instruction_sets import AVX2, running_on
from triton_lm.kernels.cpu import instruction_sets, library, panels
from triton_lm.kernels.cpu.codes import CodedMatrix
from triton_lm.kernels.cpu.instruction_sets import INSTRUCTION_SETS
from triton_lm.kernels.cpu.library import FLOAT_KINDS, Kind
from triton_lm.kernels.cpu.matrix import PanelMatrix, pack
from triton_lm.kernels.reference.grouped import Code, GroupedMatrix, pack_nibbles
from triton_lm.kernels.reference.matrix import FloatMatrix, Int8Matrix
from triton_lm.quantization.formats import INT8_GROUPS

pytestmark = [
    pytest.mark.skipif(library.load() is None, reason="needs gcc and AVX2"),
    pytest.mark.usefixtures("several_threads"),
]
SHAPES = pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (70, 45), (128, 64), (203, 1601)])


@pytest.fixture(params=INSTRUCTION_SETS, ids=lambda each: each.name)
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(panels, "_AT_ONCE", 1)  # so that a matrix is converted in several parts
    torch.manual_seed(0)
    with running_on(request.param):
        yield request.param


def random_layer(outputs, inputs, dtype=torch.float32):
    """A weight that `dtype` holds exactly, a bias or None, and some rows of x."""
    layer = nn.Linear(inputs, outputs, bias=outputs != 128).requires_grad_(False)
    return layer.weight.to(dtype).float(), layer.bias, torch.randn(131, inputs)


def checked_product(matrix, x, bias):
    """Also asserts that no row depends on its batch, over every height of tile."""
    whole = matrix(x, bias)
    for rows in (*range(10), 13, 17):
        assert torch.equal(matrix(x[:rows], bias), whole[:rows])
    return whole


def assert_within_int16_rounding(matrix, weight, x, bias, roundings=2):
    """Rounding to 1/32,767 of a run's length errs by 7e-5 of a typical number, each time."""
    x = x * torch.logspace(-8, 8, len(x))[:, None] if bias is None else x
    expected = linear(x.double(), weight.double(), None if bias is None else bias.double())
    typical = x.norm(dim=1, keepdim=True) * weight.norm(dim=1) / weight.shape[1] ** 0.5
    errors = (checked_product(matrix, x, bias) - expected) / typical
    errors /= (roundings / 2) ** 0.5  # independent errors add in squares
    assert errors.square().mean().sqrt() < 1.3e-4
    assert errors.abs().max() < 8e-4


@SHAPES
@pytest.mark.parametrize("stored", FLOAT_KINDS)
def test_fp32_products_equal_torch_on_every_cpu(instruction_set, stored, outputs, inputs):
    weight, bias, x = random_layer(outputs, inputs, stored)
    matrix = PanelMatrix(FloatMatrix(weight))
    assert matrix.kind == FLOAT_KINDS[stored]
    assert torch.equal(matrix.unpack().dense(torch.float32), weight)
    ids = torch.arange(outputs).flip(0)[None]
    assert torch.equal(matrix.rows(ids).float(), weight[ids])
    got = checked_product(matrix, x, bias)
    assert_close(got, linear(x, weight, bias), atol=1e-5, rtol=1e-5)
    with running_on(AVX2):
        assert torch.equal(PanelMatrix(FloatMatrix(weight))(x, bias), got)


@SHAPES
@pytest.mark.parametrize("scales", ["for each group", "for each row"])
def test_int8_codes_are_kept_and_multiplied_in_int16(instruction_set, scales, outputs, inputs):
    weight, bias, x = random_layer(outputs, inputs)
    if scales == "for each group":
        plain = INT8_GROUPS.round(nn.Linear(inputs, outputs).weight.detach(), torch.float32)
    else:
        codes = torch.randint(-127, 128, (outputs, 1, inputs), dtype=torch.int8)
        plain = Int8Matrix(codes, (torch.rand(outputs, 1, 1) + 0.5) / 127, inputs)
    matrix, weight = PanelMatrix(plain), plain.dense(torch.float32)
    assert matrix.kind == Kind.INT8
    assert torch.equal(matrix.unpack().dense(torch.float32), weight)
    ids = torch.arange(outputs).flip(0)[None]
    assert torch.equal(matrix.rows(ids), weight[ids])
    assert torch.equal(plain.rows(ids), weight[ids])
    assert_within_int16_rounding(matrix, weight, x, bias)


def random_codes(code, outputs, inputs, group, zeros=False, rows=False, shuffled=False):
    """A GroupedMatrix that uses every finite code, and its weights by the format's definition."""
    groups = -(-inputs // group)
    finite = code.numbers.isfinite().nonzero()[:, 0]
    codes = finite[torch.randint(len(finite), (outputs, groups, group))]
    scales = (torch.rand(outputs, groups) + 0.5) * torch.randn(outputs, groups).sign()
    zeros = torch.randint(-8, 8, scales.shape, dtype=torch.int8) if zeros else None
    row_scales = torch.logspace(-6, 2, outputs) if rows else None
    weight = (code.numbers[codes] - (0 if zeros is None else zeros[..., None])) * scales[..., None]
    weight = weight.flatten(1) * (row_scales[:, None] if rows else 1)
    order = torch.randperm(groups * group).clamp(max=inputs).int() if shuffled else None
    weight = (weight[:, order.argsort()] if shuffled else weight)[:, :inputs]
    stored = pack_nibbles(codes.byte()) if code.bits == 4 else codes.byte()
    return GroupedMatrix(code, stored, scales, inputs, zeros, row_scales, order), weight


CODED = {  # the code, the group, and what else the matrix has
    "int4": (Code.INT4, 32, {}),
    "AWQ": (Code.INT4, 128, {"zeros": True}),
    "desc_act": (Code.INT4, 48, {"zeros": True, "shuffled": True}),
    "nf4": (Code.NF4, 64, {}),
    "NVFP4": (Code.FP4, 16, {"rows": True}),
    "int8 with zeros": (Code.INT8, 32, {"zeros": True}),
    "int8 in small groups": (Code.INT8, 16, {}),
    "FP8 in blocks": (Code.FP8, 128, {}),
    "FP8 by row": (Code.FP8, None, {}),
}


@pytest.mark.parametrize("form", CODED)
def test_codes_are_kept_and_multiplied_in_int16(instruction_set, form):
    code, group, extras = CODED[form]
    for outputs, inputs in [(70, 45), (128, 321)]:
        plain, weight = random_codes(code, outputs, inputs, group or inputs, **extras)
        assert_close(plain.dense(torch.float32), weight, atol=0, rtol=1e-6)
        matrix = pack(plain, torch.float32)
        assert type(matrix) is CodedMatrix
        unpacked = matrix.unpack()
        assert torch.equal(unpacked.codes, plain.codes)
        errors = (unpacked.dense(torch.float32) - weight).norm(dim=1)
        assert (errors < 2e-4 * weight.norm(dim=1)).all()
        # Inputs, factors and weights are rounded, and so are offsets and FP8's smallest numbers.
        roundings = 4 if plain.zeros is not None or code is Code.FP8 else 3
        assert_within_int16_rounding(matrix, weight, torch.randn(45, inputs), None, roundings)
        bias = torch.randn(outputs)
        assert torch.equal(checked_product(matrix, torch.zeros(17, inputs), bias)[16], bias)


@pytest.mark.parametrize("code", [code for code in Code if code is not Code.FP8_E5M2])
def test_each_code_alone_in_its_row_gives_its_number_and_cannot_overflow(instruction_set, code):
    """A lone weight is as large as int16 allows, and so is a lone input."""
    numbers = code.numbers.nan_to_num(0)
    codes = torch.full((len(numbers), 1, 64), int((numbers == 0).nonzero()[0]), dtype=torch.uint8)
    finite = code.numbers.isfinite()
    codes[finite, 0, 5] = torch.arange(len(numbers), dtype=torch.uint8)[finite]
    stored = pack_nibbles(codes) if code.bits == 4 else codes
    matrix = CodedMatrix(GroupedMatrix(code, stored, torch.ones(len(codes), 1), 64))
    got = checked_product(matrix, torch.eye(64)[5].expand(17, 64), None)[0]
    assert_close(got, numbers, atol=4e-5 * numbers.abs().max(), rtol=0)


@pytest.mark.parametrize("flaw", ["a block of zeros with the scale 1", "one huge weight"])
def test_a_scale_far_above_its_weights_costs_no_bits(instruction_set, flaw):
    weight = 0.02 * torch.randn(64, 2, 128)
    if flaw == "one huge weight":  # and one scale for the tensor
        weight[0, 0, 0] = 300
        scales = torch.full((64, 2), 300 / 448)
    else:
        weight[:, 0] = 0
        scales = torch.tensor([1, 0.1 / 448]).repeat(64, 1)
    codes = (weight / scales[..., None]).to(torch.float8_e4m3fn)
    matrix = CodedMatrix(GroupedMatrix(Code.FP8, codes.view(torch.uint8), scales, 256))
    stored = (codes.float() * scales[..., None]).flatten(1)
    assert_within_int16_rounding(matrix, stored, torch.randn(20, 256), None, roundings=3)


@pytest.mark.parametrize(("code", "group"), [(Code.FP8_E5M2, 32), (Code.INT4, 8)])
def test_what_the_kernel_cannot_read_stays_as_it_is(code, group):
    plain, _ = random_codes(code, 8, 64, group)
    assert pack(plain, torch.float32) is plain


@SHAPES
def test_floats_are_multiplied_in_int16(instruction_set, outputs, inputs):
    weight, bias, x = random_layer(outputs, inputs, torch.float16)
    matrix = PanelMatrix(FloatMatrix(weight), "int16")
    assert matrix.kind == Kind.INT16
    errors = (matrix.unpack().dense(torch.float32) - weight).abs()
    assert (errors <= weight.norm(dim=1, keepdim=True) / 65000).all()
    assert_within_int16_rounding(matrix, weight, x, bias)


@SHAPES
def test_bf16_is_multiplied_as_bf16_where_the_cpu_can(instruction_set, outputs, inputs):
    weight, bias, x = random_layer(outputs, inputs, torch.bfloat16)
    matrix = PanelMatrix(FloatMatrix(weight.bfloat16()), "bf16")
    assert matrix.kind == (Kind.BF16_PAIRS if instruction_set.has_bf16 else Kind.INT16)
    if instruction_set.has_bf16:
        assert torch.equal(matrix.unpack().dense(torch.float32), weight)
        expected = linear(x.bfloat16().float(), weight, bias)
        assert_close(checked_product(matrix, x, bias), expected, atol=1e-5, rtol=1e-5)


def test_int16_sums_cannot_overflow(instruction_set):
    """A sum is largest when a row of x points the same way as a row of the weights."""
    ones, spike = torch.ones(128), torch.eye(128)[5]
    rows = torch.stack([ones, -ones, spike, -spike, 0 * ones, *torch.randn(9, 128)])
    got = PanelMatrix(FloatMatrix(rows), "int16")(rows, None)
    assert_close(got, rows @ rows.T, atol=0.01, rtol=3e-4)


def test_an_outlier_costs_precision_only_in_its_own_run(instruction_set):
    weight, _, x = random_layer(64, 256)
    weight[:, :64], x[:, 3] = 0, 1e6
    assert_close(
        PanelMatrix(FloatMatrix(weight), "int16")(x, None), x @ weight.T, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("products", ["fp32", "int16", "bf16"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_shows_in_its_own_row_alone(instruction_set, products, bad):
    weight, _, x = random_layer(70, 100)
    x[2, 80] = bad
    finite = PanelMatrix(FloatMatrix(weight), products)(x, None).isfinite()
    assert torch.equal(finite, x.isfinite().all(1, keepdim=True).expand_as(finite))


@pytest.mark.parametrize("each", INSTRUCTION_SETS, ids=lambda each: each.name)
def test_the_flags_of_each_instruction_set_select_its_code(each):
    """Only vectors.h has intrinsics. The kernels, which inline it, take far longer to compile."""
    sources = library._SOURCE.parent.glob("*.[ch]")
    with_intrinsics = [
        file for file in sources if re.search(r"_mm\d*_|\bOP\(", file.read_text("utf-8"))
    ]
    (vectors,) = with_intrinsics
    subprocess.run(["gcc", library._SOURCE, "-fopenmp", "-fsyntax-only", *each.flags], check=True)
    prelude = ["-include", "stdint.h", "-include", "string.h", "-Di64=int64_t", "-DINLINE="]
    command = ["gcc", *prelude, "-xc", vectors, "-Og", "-S", "-o", "-", *each.flags]
    assembly = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = [word in assembly for word in ("zmm", "vpdpwssd", "vdpbf16ps")]
    assert used == [word in each.name for word in ("AVX-512", "VNNI", "bf16")]


SKYLAKE = "avx2 fma3 f16c avx512_f avx512_bw avx512_dq avx512_vl"


@pytest.mark.parametrize(
    ("capability", "features", "name"),
    [
        ("AVX512", f"{SKYLAKE} avx512_vnni avx512_bf16 sse4a", "AVX-512 with VNNI and bf16"),
        ("AVX512", f"{SKYLAKE} avx512_vnni avx512_bf16", "AVX-512 with VNNI"),
        ("AVX512", SKYLAKE, "AVX-512"),
        ("AVX2", f"{SKYLAKE} avx512_vnni", "AVX2"),
        ("AVX2", "avx2 fma3 f16c sse4a", "AVX2"),
        ("SVE256", "neon sve bf16", None),
    ],
)
def test_a_cpu_gets_its_fastest_instruction_set(monkeypatch, capability, features, name):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), 1))
    assert next((each.name for each in instruction_sets.usable()), None) == name
