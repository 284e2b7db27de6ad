"""Fusions of the rotary position embedding."""

import inspect
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from ..kernels.table import Kernels
from ..layers.edits import Edits, submodules
from ..layers.stages import is_offloaded
from ..loading.loaded import LoadedModel

_ROTARY = "apply_rotary_pos_emb"
Stock = Callable[..., Any]  # transformers' function of that name, which differs by model


def freeze_rope(loaded: LoadedModel, edits: Edits) -> None:
    """Dynamic RoPE reads the last position on the host in every step, which rules out graphs.

    It changes its frequencies only past its original length, so within that it can stop looking.
    """
    for _, _, module in submodules(loaded.model):
        if loaded.context > getattr(module, "original_max_seq_len", 0):
            continue
        kinds = getattr(module, "rope_type", None)
        if isinstance(kinds, dict) and "dynamic" in kinds.values():  # by type of layer
            frozen = {layer: "default" for layer, kind in kinds.items() if kind == "dynamic"}
            edits.set(module, "rope_type", kinds | frozen)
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
        if not stock or is_offloaded(module):  # its forward may be the one that fetches weights
            continue
        if _is_like_llama(stock):
            ours = partial(_like_llama, loaded.kernels, stock)
        elif _is_like_gptj(stock) and hasattr(module, "rotary_dim"):
            ours = partial(_like_gptj, loaded.kernels, stock)
            # The module then hands over whole heads, and does not split and join them itself.
            edits.set(module, "rotary_dim", None)
        else:
            continue
        edits.set(module, "forward", _with_global(forward, _ROTARY, ours).__get__(module))


def _like_llama(kernels: Kernels, stock: Stock, *arguments: Tensor, **others: Any) -> Any:
    """q and k are [batch, heads, tokens, size]. GPT-NeoX rotates only the start of each head."""
    if others or len(arguments) != 4:  # as in an indexer, which may rotate q alone
        return stock(*arguments, **others)
    q, k, cos, sin = arguments
    tokens, size = q.shape[-2:]
    fits = cos.shape[:-1] == (len(q), tokens) == (1, tokens) and k.shape[2:] == (tokens, size)
    if not (fits and q.dtype == k.dtype == cos.dtype):
        return stock(q, k, cos, sin)
    return kernels.rotary((q, k), cos, sin, False)


def _like_gptj(kernels: Kernels, stock: Stock, x: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    """x is [1, tokens, heads, size]."""
    return kernels.rotary((x.transpose(1, 2),), cos, sin, True)[0].transpose(1, 2)


def _is_like_llama(stock: Stock) -> bool:
    q, k, cos, sin = torch.randn(4, 1, 2, 3, 8, generator=torch.Generator().manual_seed(0))
    return _agree(_like_llama, stock, q, k, cos[:, 0], sin[:, 0])


def _is_like_gptj(stock: Stock) -> bool:
    x, cos, sin = torch.randn(3, 1, 2, 3, 8, generator=torch.Generator().manual_seed(0))
    return _agree(_like_gptj, stock, x, sin[:, :, 0, :4], cos[:, :, 0, :4])


def _agree(ours: Callable[..., Any], stock: Stock, *arguments: Tensor) -> bool:
    try:
        expected = torch.cat(tuple(stock(*arguments)))
    except Exception:  # this model's function takes other arguments
        return False
    got = torch.cat(tuple(ours(Kernels(), stock, *arguments)))
    return got.shape == expected.shape and torch.allclose(got, expected, atol=1e-5)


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
