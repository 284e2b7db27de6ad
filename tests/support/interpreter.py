"""What Triton's interpreter lacks: our inline PTX, arithmetic in bf16, and right rounding to FP8.

The instructions follow NVIDIA's PTX manual, and the conversions are torch's.
"""

from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# numpy has neither type, so the interpreter holds their bits.
_NARROW = {tl.bfloat16: (torch.bfloat16, np.uint16), tl.float8e4nv: (torch.float8_e4m3fn, np.uint8)}
_STOCK = dict(vars(InterpreterBuilder))


def _prmt(first, second, places):
    assert not (places & 0x8888).any()  # those bits would ask for a byte's sign
    both = first.astype(np.uint64) | second.astype(np.uint64) << 32
    picked = ((both >> 8 * (places >> 4 * i & 7) & 255) << 8 * i for i in range(4))
    return [sum(picked)]


_PTX = {
    "prmt.b32 $0, $1, $2, $3;": _prmt,
    "lop3.b32 $0, $1, $2, $3, 0xEA;": lambda a, b, c: [a & b | c],  # 0xF0 & 0xCC | 0xAA
    "mov.b32 {$0, $1}, $2;": lambda word: [word & 0xFFFF, word >> 16],
}


def _inline_asm(builder, asm, constraints, values, types, is_pure, pack):
    results = _PTX[asm](*(value.data.astype(np.uint32) for value in values))
    handles = [
        TensorHandle(result.astype(kind.scalar.name), kind.scalar)
        for result, kind in zip(results, types, strict=True)
    ]
    return SimpleNamespace(get_result=handles.__getitem__)


def _widened(x):
    if x.dtype.scalar not in _NARROW:
        return x
    values = torch.from_numpy(x.data.copy()).view(_NARROW[x.dtype.scalar][0])
    return TensorHandle(values.float().numpy(), tl.float32)


def _cast(builder, x, kind, rounding=None):
    if kind.scalar not in _NARROW:
        return _STOCK["cast_impl"](builder, _widened(x), kind)
    dtype, bits = _NARROW[kind.scalar]
    rounded = torch.tensor(_widened(x).data).to(dtype)
    return TensorHandle(rounded.view(getattr(torch, bits.__name__)).numpy(), kind.scalar)


def _binary_op(builder, x, y, operation):
    result = _STOCK["binary_op"](builder, _widened(x), _widened(y), operation)
    return _cast(builder, result, x.dtype) if x.dtype.scalar in _NARROW else result


def _dot(builder, x, y, *others):
    return _STOCK["create_dot"](builder, _widened(x), _widened(y), *others)


ADDITIONS = {
    "create_inline_asm": _inline_asm,
    "cast_impl": _cast,
    "create_fp_to_fp": _cast,
    "binary_op": _binary_op,
    "create_dot": _dot,
}
