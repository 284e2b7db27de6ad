"""Compiles the CUDA kernels for these architectures, and prints what each variant uses."""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from tests.support.cuda import recorded_launches
from tests.support.grouped import random_grouped
from tests.support.loras import Case
from tests.support.steps import chunk, packed
from triton_lm.kernels.cuda import (
    attention,
    elementwise,
    int8,
    lora,
    matvec,
    mixers,
    sampling,
    sparse,
    tiles,
)
from triton_lm.kernels.cuda.experts import PackedStack
from triton_lm.kernels.cuda.grouped import PackedMatrix
from triton_lm.kernels.cuda.launch import Gpu
from triton_lm.kernels.paged import AttentionLayer
from triton_lm.kernels.reference.matrix import Int8Matrix
from triton_lm.kernels.reference.sampling import DrawInput, PenaltyInput
from triton_lm.kernels.sparse import EntryLayer, Span
from triton_lm.kernels.states import ConvLayer, Gating, RecurrentLayer, Scan

# A reshape that gives a tensor core its left operand, with no change of layout in between.
_DECODED = r"tt\.reshape .* -> tensor<\w+, #ttg\.dot_op<\{opIdx = 0"
# Compiling takes seconds, so the cards share the formats: one with few tokens, and one with many.
FORMATS = {
    75: ("MXFP4", "AWQ"),
    80: ("nf4", "int8 with zeros"),
    86: ("NVFP4", "int8 with zeros"),
    90: ("int4", "FP8 in blocks"),
    100: ("E5M2", "FP8"),
}


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_the_largest_variants(gpu, half):
    """Smaller heads and token counts have tiles that are no larger."""
    steps = (
        (half, 128, 1, 1),
        (half, 128, 200, 1),
        (half, 128, 1, 16),
        (torch.float32, 256, 1, 16),
    )
    for dtype, size, sequences, each in steps:
        q, k = (empty(dtype, 1, heads, sequences * each, size) for heads in (8, 2))
        layer = AttentionLayer(q, k, k, 1.0, window=100, softcap=1.0)
        layer.sinks = empty(torch.float32, 8)
        layer.allocate(1)
        attention.attend(q, k, k, layer, packed([chunk(0, each, 1, [0])] * sequences, "meta"))
    grouped = (1, min(65, tiles.most_tokens(gpu)))
    for dtype, groups, counts in ((torch.float16, 1, (2, 64, 129, 513)), (half, 64, grouped)):
        codes = empty(torch.int8, 16384 if groups == 1 else 4096, groups, 4096 // groups)
        fused = int8.FusedInt8Matrix(Int8Matrix(codes, codes[..., :1].to(dtype), 4096))
        for count in counts:
            fused.forward(empty(dtype, count, 4096), None)
    matvec.matvec(empty(half, 2560), empty(half, 10, 2560), None)
    x, weight, heads = empty(half, 2, 4096), empty(half, 4096), empty(half, 1, 8, 2, 128)
    elementwise.silu_gate(x)
    elementwise.norm(x, x, weight, weight, 1e-5, True)
    elementwise.rotary((heads, heads), heads[:, 0], heads[:, 0], False)
    case = Case(4096, 4096, 2, half, half)
    case.updates.move_to(x.device)
    lora.add_lora(x, x, case.updates, empty(torch.int64, 2))
    scores, rows, amounts = empty(torch.float32, 2, 128256), empty(torch.int64, 2), x[:, 0].float()
    sampling.penalize(scores, PenaltyInput(rows, rows, scores > 0, scores, *[amounts] * 3))
    sampling.draw(scores, DrawInput(rows, rows, *[amounts] * 4))


def launch_wide_attention(gpu, half):
    """Compiling takes seconds, so the cards share the cases. These also have ALiBi and chunks."""
    cases = {75: [(torch.float32, 512)], 86: [(half, 512), (half, 576)], 100: [(half, 512)]}
    for dtype, size in cases.get(gpu.capability, ()):
        q, k, v = (empty(dtype, 1, 8, 16, width) for width in (size, size, 512))
        layer = AttentionLayer(q, k, v, 1.0, window=100)
        layer.is_chunked = True
        layer.slopes = empty(torch.float32, 8)
        layer.allocate(1)
        attention.attend(q, k, v, layer, packed([chunk(0, 16, 1, [0])], "meta"))


def launch_two_way_attention(half):
    """With Gemma 3's heads, and every setting that looking ahead changes."""
    q, k = (empty(half, 1, heads, 16, 256) for heads in (8, 4))
    layer = AttentionLayer(q, k, k, 1.0, window=100)
    layer.is_two_way = True
    layer.most_ahead = 99
    layer.slopes = empty(torch.float32, 8)
    layer.allocate(1)
    attention.attend(q, k, k, layer, packed([chunk(0, 16, 1, [0])], "meta"))


def launch_packed_products(gpu, half):
    few, many = (random_grouped(name, 4096, 4096, "meta") for name in FORMATS[gpu.capability])
    PackedMatrix(few, half).forward(empty(half, 1, 4096), None)
    ordered = random_grouped("GPTQ with desc_act", 16, 4096, "meta")
    PackedMatrix(ordered, half).forward(empty(half, 513, 4096), None)
    stack = PackedStack([many] * 2, half)
    stack.product.uses_fp8 = stack.product.fits_fp8
    routes = stack.route(empty(torch.int64, 200, 2))
    stack.mix(stack.forward(empty(half, 200, 4096), None, routes), empty(half, 200, 2), routes)


def launch_sparse_attention(half):
    """With the shapes of DeepSeek V3.2."""
    numbers = empty(torch.int64, 200)
    keys, latents = (EntryLayer(empty(half, 1, 1, n), min(n, 512), 0, 1, 0) for n in (128, 576))
    for layer in (keys, latents):
        layer.allocate(1)
    q, weights = empty(torch.float32, 200, 64, 128), empty(torch.float32, 200, 64)
    chosen = sparse.choose(q, weights, Span(keys, *[numbers] * 4), 2048, 163840)
    span = Span(latents, *[numbers] * 4, chosen)
    sparse.attend(empty(half, 200, 128, 576), [span], 1.0, empty(torch.float32, 128))


def launch_mixers(gpu, half):
    """The cards take turns at the delta rule and at Mamba 2."""
    batch, x = packed([chunk(0, 2, 1, [0])], "meta"), empty(half, 2, 4096)
    heads, constants = empty(half, 2, 32, 128), empty(torch.float32, 32)
    scan = Scan(*[constants] * 3, 0.0, 1.0) if gpu.capability in (80, 100) else None
    convolution = ConvLayer(empty(half, 4096, 4), x[0], True, half)
    recurrence = RecurrentLayer(heads, heads, scan)
    for layer in (convolution, recurrence):
        layer.allocate(2, 8)
    mixers.convolve(x, convolution, batch)
    mixers.recur(heads, heads, heads, x[:, :32], None if scan else x[:, :32], recurrence, batch)
    mixers.gated_norm(x, x, x[0], Gating(128, 1e-6, bool(scan), True))


def describe(launch, target):
    """The steps of a real launch, up to the point where it needs a GPU."""
    kernel, backend = launch.kernel, make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *source = kernel._pack_args(backend, launch.fixed, *bind(*launch.args, **launch.fixed))
    compiled = triton.compile(ASTSource(kernel, *source), target=target, options=vars(options))
    return {
        "name": kernel.fn.__name__,
        "dtype": str(launch.args[0].dtype),
        "shared": compiled.metadata.shared,
        "tensor_cores": "mma." in compiled.asm["ptx"],
        "decodes_for_tensor_cores": bool(re.search(_DECODED, compiled.asm["ttgir"])),
        "spilled": spilled_bytes(compiled.asm["cubin"]) if target.arch < 80 else None,
    }


def spilled_bytes(cubin):
    """How much of a thread's values did not fit in its registers."""
    with NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_for(arch):
    gpu = Gpu(arch, 100)
    half = torch.bfloat16 if arch >= 80 else torch.float16
    with recorded_launches(gpu) as launches:
        launch_the_largest_variants(gpu, half)
        launch_wide_attention(gpu, half)
        if arch in (86, 90):  # compiling takes seconds
            launch_two_way_attention(half)
        launch_packed_products(gpu, half)
        launch_sparse_attention(half)
        launch_mixers(gpu, half)
    target = GPUTarget("cuda", arch, 32)
    # ptxas's optimizer takes much of the time. It has a say only in the spills.
    triton.knobs.nvidia.disable_ptxas_opt = arch >= 80
    return [describe(launch, target) for launch in launches]


if __name__ == "__main__":
    print(json.dumps({arch: compile_for(int(arch)) for arch in sys.argv[1:]}))
