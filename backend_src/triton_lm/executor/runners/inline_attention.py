"""Brings paged attention to the models that spell it out as a product, a softmax and a product.

BLOOM, MPT, GPT-Neo and others never call an attention function that we could replace. So inside
their attention modules, the product of queries and keys gives a stand-in for the scores. It notes
what the model does to it, and its product with the values is the paged attention.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...layers.edits import Edits
from ...loading.self_check import Unsupported
from .masks import is_note
from .paged_cache import paged_attention

_PRODUCTS = (torch.matmul, torch.bmm)
_BIASED_PRODUCTS = (torch.baddbmm, Tensor.baddbmm)
# The kernel masks and normalizes by itself. `max` only keeps masked scores finite.
_LEFT_TO_THE_KERNEL = (functional.softmax, functional.dropout, torch.where, torch.max)


def is_inline(module: nn.Module) -> bool:
    """Only transformers' own classes count: other code may do anything to long sequences."""
    kind = type(module)
    if not (kind.__module__.startswith("transformers.") and kind.__name__.endswith("Attention")):
        return False
    methods = (inspect.unwrap(value) for value in vars(kind).values() if inspect.isfunction(value))
    names = {name for method in methods for name in method.__code__.co_names}
    return "softmax" in names and "ALL_ATTENTION_FUNCTIONS" not in names


class InlineAttention(TorchFunctionMode):
    """It is active while one module runs."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module
        self._arguments: dict[str, Any] = {}  # for `paged_attention`, learned from the first call

    def install(self, edits: Edits) -> None:
        def enter(*_: Any) -> None:
            self.__enter__()  # type: ignore[no-untyped-call]

        def leave(*_: Any) -> None:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

        edits.enter_context(self._module.register_forward_pre_hook(enter))
        edits.enter_context(self._module.register_forward_hook(leave, always_call=True))

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _PRODUCTS and isinstance(args[0], _Scores):
            return self._attend(*args)
        if op in _PRODUCTS and args[1].ndim > 2:
            return _Scores(*args)
        if op in _BIASED_PRODUCTS:
            return _biased_scores(*args, **kwargs)
        if op is torch.zeros and len(args) == 3:  # an empty bias, as large as the scores
            return torch.zeros((), **kwargs).expand(args)
        return op(*args, **kwargs)

    def _attend(self, scores: "_Scores", values: Tensor) -> Tensor:
        """Takes and gives [1, heads, tokens, size], or the same without the first axis."""
        q, k, v = (x if x.ndim == 4 else x[None] for x in (scores.queries, scores.keys, values))
        if not self._arguments:
            self._arguments = {
                "attention_mask": next(filter(is_note, scores.terms), None),
                "sliding_window": _window_of(self._module),
                "alibi_slopes": _slopes_in(scores.terms),
            }
        mixed, _ = paged_attention(self._module, q, k, v, scaling=scores.scale, **self._arguments)
        mixed = mixed.transpose(1, 2)
        return mixed if values.ndim == 4 else mixed[0]


class _Scores:
    """Stands for [..., tokens, tokens] scores. What it has no method for fails the self-check."""

    device = torch.device("cpu")  # so the constants that a model makes for it need no upload

    def __init__(self, queries: Tensor, transposed_keys: Tensor) -> None:
        self.queries = queries
        self.keys = transposed_keys.mT
        self.scale = 1.0
        self.terms: list[Tensor] = []  # what was added: biases and masks
        self.dtype = queries.dtype
        self.shape = torch.Size([*queries.shape[:-1], transposed_keys.shape[-1]])

    def __add__(self, term: Tensor) -> Self:
        self.terms.append(term)
        return self

    def __mul__(self, factor: float | Tensor) -> Self:
        if not isinstance(factor, Tensor):  # which would be a mask
            self.scale *= factor
        return self

    def __truediv__(self, divisor: float) -> Self:
        self.scale /= divisor
        return self

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def view(self, *shape: int) -> Self:
        rest = self.shape.numel() // abs(math.prod(shape))
        self.shape = torch.Size([rest if size == -1 else size for size in shape])
        return self

    def _unchanged(self, *_: Any) -> Self:
        return self

    to = float = masked_fill = _unchanged

    @classmethod
    def __torch_function__(
        cls, op: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op not in _LEFT_TO_THE_KERNEL:
            raise Unsupported(f"its attention applies {op.__name__} to the scores")
        return next(argument for argument in args if isinstance(argument, cls))


def _biased_scores(
    bias: Tensor, batch1: Tensor, batch2: Tensor, beta: float = 1, alpha: float = 1
) -> _Scores:
    """Has the signature of `torch.baddbmm`."""
    if beta != 1:
        raise Unsupported("its attention scales a bias")
    return _Scores(batch1, batch2) * alpha + bias


def _slopes_in(terms: list[Tensor]) -> Tensor | None:
    """ALiBi comes as [heads, 1, tokens], and rises by a head's slope from each key to the next."""
    for term in terms:
        if term.is_floating_point() and term.ndim == 3 and term.shape[1] == 1:
            return term[:, 0, 1].float() - term[:, 0, 0].float()
    return None


def _window_of(module: nn.Module) -> int:
    """GPT-Neo keeps each layer's mask for the whole context, [1, 1, context, context]. 0 is all."""
    for mask in module.buffers(recurse=False):
        if mask.ndim == 4 and not mask[0, 0, -1].all():
            return int(mask[0, 0, -1].count_nonzero())
    return 0
