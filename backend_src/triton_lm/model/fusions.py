"""Fusions replace parts of one transformers model by equal parts that launch fewer kernels.

Each takes the model and an `Edits`, through which the caller undoes it if the self-check fails.
"""

import inspect
from collections.abc import Callable
from itertools import accumulate, pairwise
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.reference import elementwise
from .edits import Edits, submodules
from .fused_modules import Columns, GatedMlp, RmsNorm, SharedLinear
from .linear import as_linear, can_merge, is_linear, merge
from .loaded import LoadedModel

_ROTARY = "apply_rotary_pos_emb"


def fuse_mlps(loaded: LoadedModel, edits: Edits) -> None:
    for parent, name, module in submodules(loaded.model):
        if fused := _gated_mlp(module, loaded):
            edits.set(parent, name, fused)


def _gated_mlp(module: Any, loaded: LoadedModel) -> GatedMlp | None:
    parts, names = dict(module.named_children()), ("gate_proj", "up_proj", "down_proj", "act_fn")
    if parts.keys() != set(names):
        return None
    (gate, up, down, act), kernels = map(parts.__getitem__, names), loaded.kernels
    if not (can_merge(gate, up) and is_linear(down)):
        return None
    matrix = as_linear(gate).matrix
    if not _computes(module, lambda x: down(act(gate(x)) * up(x)), matrix.inputs, loaded):
        return None
    is_silu, size = _computes(act, functional.silu, matrix.outputs, loaded), matrix.outputs

    def gating(x: Tensor) -> Tensor:
        return kernels.silu_gate(x) if is_silu else act(x[..., :size]) * x[..., size:]

    return GatedMlp(merge(gate, up), as_linear(down), gating)


def fuse_norms(loaded: LoadedModel, edits: Edits) -> None:
    for parent, name, module in submodules(loaded.model):
        stored = (
            getattr(module, "weight", None) if type(module).__name__.endswith("RMSNorm") else None
        )
        epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if stored is None or (stored.ndim, stored.dtype) != (1, loaded.dtype) or epsilon is None:
            continue
        # Gemma stores weight - 1. Half precision would round the sum, so that is kept in fp32.
        for weight in (stored.detach().clone(), stored.detach().float() + 1):
            if _computes(
                module, norm := RmsNorm(weight, epsilon, loaded.kernels), len(weight), loaded
            ):
                edits.set(parent, name, norm)
                break


def merge_qkv(loaded: LoadedModel, edits: Edits) -> None:
    """Compute q, k and v in one product, when the first of them is asked for."""
    names = ("q_proj", "k_proj", "v_proj")
    for _, _, module in submodules(loaded.model):
        parts = [getattr(module, name, None) for name in names]
        # Only self-attention gives all three the same input.
        if can_merge(*parts) and getattr(module, "is_causal", False) is True:
            shared = SharedLinear(merge(*parts), len(names))
            bounds = accumulate((as_linear(part).matrix.outputs for part in parts), initial=0)
            for name, (start, end) in zip(names, pairwise(bounds), strict=True):
                edits.set(module, name, Columns(shared, slice(start, end)))


def freeze_rope(loaded: LoadedModel, edits: Edits) -> None:
    """Dynamic RoPE reads the last position on the host in every step, which rules out graphs.

    It changes its frequencies only past its original length, so within that it can stop looking.
    """
    for _, _, module in submodules(loaded.model):
        if loaded.context > getattr(module, "original_max_seq_len", 0):
            continue
        if isinstance(kinds := getattr(module, "rope_type", None), dict):  # by type of layer
            frozen = {layer: "default" if it == "dynamic" else it for layer, it in kinds.items()}
            edits.set(module, "rope_type", frozen)
        elif kinds == "dynamic":
            edits.set(module, "rope_type", "default")


def fuse_rotary(loaded: LoadedModel, edits: Edits) -> None:
    """Send the rotary embedding to the kernel table, in this model and in no other.

    Attention modules call a global function of their modeling file. Each gets a copy of its
    `forward` that sees our function under that name.
    """
    for _, _, module in submodules(loaded.model):
        forward = type(module).forward
        inner = inspect.unwrap(forward)
        stock = inner.__globals__.get(_ROTARY) if _ROTARY in inner.__code__.co_names else None
        if stock and _is_rotary(stock):
            copy = _with_global(forward, _ROTARY, _rotary_through(loaded, stock))
            edits.set(module, "forward", copy.__get__(module))


def _is_rotary(stock: Callable[..., Any]) -> bool:
    q, k, cos, sin = torch.randn(4, 1, 2, 3, 8, generator=torch.Generator().manual_seed(0))
    cos, sin = cos[:, 0], sin[:, 0]
    try:
        expected = torch.cat(stock(q, k, cos, sin))
    except Exception:  # this model's function takes other arguments
        return False
    got = torch.cat([elementwise.rotary(x, cos, sin) for x in (q, k)])
    return got.shape == expected.shape and torch.allclose(got, expected, atol=1e-5)


def _rotary_through(loaded: LoadedModel, stock: Callable[..., Any]) -> Callable[..., Any]:
    kernels = loaded.kernels

    def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        whole_heads = cos.shape == sin.shape == (len(q), *q.shape[2:]) == (1, *k.shape[2:])
        if args or kwargs or not (whole_heads and q.dtype == k.dtype == cos.dtype):
            return stock(q, k, cos, sin, *args, **kwargs)
        return kernels.rotary(q, cos, sin), kernels.rotary(k, cos, sin)

    return rotary


def _with_global(function: Any, name: str, value: object) -> FunctionType:
    """A copy of a function, and of the decorators around it, for which a global has this value."""
    wrapped = getattr(function, "__wrapped__", None)
    cells = tuple(
        CellType(_with_global(wrapped, name, value))
        if wrapped and cell.cell_contents is wrapped
        else cell
        for cell in function.__closure__ or ()
    )
    scope = function.__globals__ | {name: value}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _computes(module: Any, formula: Callable[..., Tensor], width: int, loaded: LoadedModel) -> bool:
    """Whether a module is this formula, on inputs small and large enough to show clamps."""
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    x = torch.randn(1, 3, width, generator=torch.Generator().manual_seed(0))
    x = (x * torch.tensor([0.003, 1, 30])[:, None]).to(loaded.device, loaded.dtype)
    try:
        expected, got = module(x.clone()).float(), formula(x).float()
    except (RuntimeError, AttributeError):
        return False
    finite = expected.isfinite()
    if got.shape != expected.shape or not finite[0, 0].all():
        return False
    largest = expected.where(finite, 0).abs().amax(-1, keepdim=True)
    close = (got - expected).abs() <= max(1e-5, 4 * torch.finfo(x.dtype).eps) * largest
    # In fp16 the large inputs may overflow. They must then do so in both.
    return bool(close.where(finite, ~got.isfinite()).all())


FUSIONS = {  # by the name that a warning gives
    "fused MLPs": fuse_mlps,
    "fused norms": fuse_norms,
    "merged q, k and v": merge_qkv,
    "fixed rotary frequencies": freeze_rope,
    "the fused rotary embedding": fuse_rotary,
}
