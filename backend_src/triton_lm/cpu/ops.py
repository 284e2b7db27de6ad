"""The kernels as functions of fp32 CPU tensors. Callers first check `library.load()`."""

import ctypes
import mmap
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor
from torch.nn.functional import pad

from .library import Kernel, call

INT8_GROUP = 64  # inputs that share a scale: RUN in linear.h
KINDS = [torch.float32, torch.bfloat16, torch.float16, torch.int8]  # as kernels.c numbers them
_PANEL = 16


class _Matrix(ctypes.Structure):
    _fields_ = [(name, c_int64) for name in ("kind", "inputs", "outputs", "groups")] + [
        (name, c_void_p) for name in ("weights", "scales", "bias")
    ]


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _dense(x: Tensor, width: int) -> Tensor:
    """The kernels read raw memory, so anything unexpected must stop here."""
    if x.dtype is not torch.float32 or x.shape[-1] != width or not x.is_cpu:
        raise TypeError(f"expected fp32 [..., {width}] on the CPU, got {x.dtype} {x.shape}")
    return x.contiguous()


def _narrowest(weight: Tensor) -> Tensor:
    """The weight in 16 bits if that loses nothing, as when the checkpoint was stored so."""
    for dtype in (torch.bfloat16, torch.float16):
        if weight.itemsize > 2 and torch.equal((narrow := weight.to(dtype)).float(), weight):
            return narrow
    return weight


def _panels(matrix: Tensor) -> Tensor:
    """[outputs, n] -> [panels, n, 16], padded to a multiple of 4 panels."""
    padded: Tensor = pad(matrix, (0, 0, 0, -len(matrix) % (4 * _PANEL)))
    return padded.reshape(-1, _PANEL, matrix.shape[1]).transpose(1, 2).contiguous()


class _Arena:
    """Memory in huge pages, so that a pass over the weights does not miss the TLB every 4 KB."""

    _BLOCK = 64 << 20

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def copy(self, tensor: Tensor) -> Tensor:
        size = -(-tensor.nbytes // 64) * 64
        if size > len(self._rest):
            block = mmap.mmap(-1, max(size, self._BLOCK), mmap.MAP_PRIVATE)
            with suppress(OSError):
                block.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(block, dtype=torch.uint8)
        place, self._rest = self._rest[: tensor.nbytes], self._rest[size:]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)


_ARENA = _Arena()


class Matrix:
    """x -> x @ weight.T + bias, in fp32.

    The weight [outputs, inputs] holds floats of any width, or int8 codes. Codes come with scales
    [outputs, groups]: one for each INT8_GROUP inputs, or one for the whole row.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None) -> None:
        self._outputs, self._inputs = weight.shape
        panels = _panels(_narrowest(weight))
        if panels.dtype == torch.bfloat16:
            panels = panels.unflatten(2, (2, 8)).transpose(2, 3).contiguous()
        self.tensors = (  # owned here, pointed to from C
            _ARENA.copy(panels),
            None if scales is None else _ARENA.copy(_panels(scales.float())),
            None if bias is None else _panels(bias[:, None].float()),
        )
        groups = 0 if scales is None else scales.shape[1]
        sizes = (KINDS.index(panels.dtype), self._inputs, self._outputs, groups)
        self._struct = _Matrix(*sizes, *map(address, self.tensors))
        self._address = ctypes.addressof(self._struct)

    def __call__(self, x: Tensor) -> Tensor:
        x = _dense(x, self._inputs)
        y = x.new_empty((*x.shape[:-1], self._outputs))
        call(Kernel.LINEAR, self._address, x.data_ptr(), y.data_ptr(), x.numel() // self._inputs)
        return y

    def lookup(self) -> Callable[[Tensor], Tensor]:
        """ids -> those rows of a float weight, in fp32: an embedding with no copy of its own."""
        panels = self.tensors[0]
        if panels.dtype == torch.bfloat16:
            panels = panels.transpose(2, 3)
        table = panels.view(len(panels), self._inputs, 2, 8).permute(0, 2, 3, 1)
        return lambda ids: table[ids // _PANEL, ids // 8 % 2, ids % 8].float()


def silu_gate(x: Tensor) -> Tensor:
    """[..., 2n] -> [..., n]: silu of the first half times the second. 8 divides n."""
    *shape, width = x.shape
    x, y = _dense(x, width // 16 * 16), x.new_empty((*shape, width // 2))
    call(Kernel.SILU_GATE, x.data_ptr(), y.data_ptr(), x.numel() // width, width // 2)
    return y


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """`weight` is dense fp32, and 8 divides its size."""
    size = weight.numel()
    x = _dense(x, size)
    y = torch.empty_like(x)
    rows = x.numel() // size
    call(Kernel.RMS_NORM, x.data_ptr(), weight.data_ptr(), y.data_ptr(), rows, size, float(epsilon))
    return y


def can_rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    return (
        q.ndim == k.ndim == 4
        and cos.shape == sin.shape == (len(q), *q.shape[2:]) == (1, *k.shape[2:])
        and q.dtype is k.dtype is cos.dtype is sin.dtype is torch.float32
        and q.is_cpu
        and q.stride(3) == k.stride(3) == 1
        and cos.is_contiguous()
        and sin.is_contiguous()
    )


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of x [1, heads, tokens, size] by dense cos and sin [1, tokens, size]."""
    _, heads, tokens, size = shape = x.shape
    _, head, token, _ = x.stride()
    y = x.new_empty(shape)
    call(
        Kernel.ROTATE,
        x.data_ptr(),
        head,
        token,
        cos.data_ptr(),
        sin.data_ptr(),
        y.data_ptr(),
        heads,
        tokens,
        size,
    )
    return y
