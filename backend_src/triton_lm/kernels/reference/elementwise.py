"""The small operations between a model's matrix products."""

import torch
from torch import Tensor
from torch.nn import functional


def silu_gate(x: Tensor) -> Tensor:
    """[..., 2n] -> [..., n]: SiLU of the first half, times the second half."""
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def gelu(x: Tensor, uses_tanh: bool) -> Tensor:
    return functional.gelu(x, approximate="tanh" if uses_tanh else "none")


def norm(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    epsilon: float,
    centered: bool,
) -> tuple[Tensor, Tensor]:
    """Returns x + addend, and its norm: a LayerNorm if `centered`, and otherwise an RMSNorm.

    Only a LayerNorm has a bias. The norm is computed in the dtype of `weight`, which may be wider.
    """
    total = x if addend is None else x + addend
    wide = total.to(weight.dtype)
    if centered:
        return total, functional.layer_norm(wide, weight.shape, weight, bias, epsilon).to(x)
    return total, functional.rms_norm(wide, weight.shape, weight, epsilon).to(x)


def rotary(
    inputs: tuple[Tensor, ...], cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, ...]:
    """Rotate the first `width` elements of each head, in one or two [1, heads, tokens, size].

    As in Llama, cos and sin are [1, tokens, width], and element i is paired with i + width / 2.
    If `interleaved`, as in GPT-J, they are [1, tokens, width / 2], and neighbours are paired.
    """
    if interleaved:
        cos, sin = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
    width = cos.shape[-1]

    def rotate(x: Tensor) -> Tensor:
        part, rest = x[..., :width], x[..., width:]
        if interleaved:
            partners = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
        else:
            partners = torch.cat([-part[..., width // 2 :], part[..., : width // 2]], -1)
        rotated = (part * cos + partners * sin).to(x.dtype)
        return torch.cat([rotated, rest], -1) if rest.shape[-1] else rotated

    return tuple(map(rotate, inputs))
