"""Compiles the attention kernel for one architecture, and prints each variant's shared memory."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from triton_lm.kernels.cuda import attention as cuda
from triton_lm.kernels.paged import AttentionLayer

NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


def shared_memory(arch, dtype, size, tokens):
    q, k = (torch.empty(1, heads, 1, size, dtype=dtype, device="meta") for heads in (8, 2))
    layer = AttentionLayer(q, k, k, 1.0, window=100, softcap=1.0)
    layer.sinks = torch.empty(8)
    layer.allocate(1)
    constants = cuda.constants(layer, tokens, 1)
    data = f"*{NAMES[dtype]}"
    types = {
        **dict.fromkeys(["q", "keys", "values"], data),
        **dict.fromkeys(["sinks", "log_sums"], "*fp32"),
        "out": "*fp32" if constants["SPLIT"] else data,
        **dict.fromkeys(["query_starts", "lengths", "table_starts", "tables"], "*i64"),
        **dict.fromkeys(["num_sequences", "num_tokens", "q_head", "q_token"], "i32"),
        **dict.fromkeys(["scale", "softcap"], "fp32"),
        **dict.fromkeys(constants, "constexpr"),
    }
    signature = {name: types[name] for name in cuda.paged_attention.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(6)}  # as at a real launch
    source = ASTSource(cuda.paged_attention, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=cuda.LAUNCH)
    assert compiled.asm["cubin"]
    return compiled.metadata.shared


if __name__ == "__main__":
    arch = int(sys.argv[1])
    half = torch.bfloat16 if arch >= 80 else torch.float16
    variants = [
        (torch.float16, 64, 512),
        (half, 96, 512),
        (half, 128, 1),
        (half, 256, 512),
        (torch.float32, 256, 512),
    ]
    print(json.dumps({str(variant): shared_memory(arch, *variant) for variant in variants}))
