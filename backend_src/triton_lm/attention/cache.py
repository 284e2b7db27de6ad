"""The paged cache of a whole model, and the function through which transformers reaches it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from . import reference
from .layer import Layer
from .step import Step

IMPLEMENTATION = "triton_lm"
Attend = Callable[[Tensor, Tensor, Tensor, Layer, Step], Tensor]

# Arguments that models pass along and that do not change what attention computes.
_HARMLESS = {
    *("dropout", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


class Unsupported(Exception):
    """The model asks of attention something that the paged cache does not do."""


class PagedCache:
    """Layers are learnt from the first forward, and then known by the order of their calls."""

    def __init__(self, num_pages: int) -> None:
        self.layers: list[Layer] = []
        self.attends: list[Attend] = []  # by layer
        self.num_pages = num_pages  # one more is allocated, for padding to write to
        self.calls = 0

    def resize(self, num_pages: int) -> None:
        self.num_pages = num_pages
        for layer in self.layers:
            layer.allocate(num_pages + 1)

    def narrow(self, dtype: torch.dtype) -> None:
        """Store keys and values in `dtype` from now on, though the model computes them in fp32."""
        for layer in self.layers:
            layer.dtype = dtype
        self.resize(self.num_pages)

    @contextmanager
    def serving(self, step: Step) -> Iterator[None]:
        # Some models drop extra keyword arguments, so the step cannot travel as one.
        self.calls, token = 0, active.set((self, step))
        try:
            yield
        finally:
            active.reset(token)


active: ContextVar[tuple[PagedCache, Step] | None] = ContextVar("step", default=None)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if (current := active.get()) is None:
        raise RuntimeError("this model is in use by a packed runner, which must make the call")
    cache, step = current
    if cache.calls == len(cache.layers):
        causal = others.pop("is_causal", None) is not False and getattr(module, "is_causal", True)
        unknown = [name for name, it in others.items() if name not in _HARMLESS and it is not None]
        if unknown or attention_mask is not None or not causal:
            raise Unsupported(f"attention takes {', '.join(unknown) or 'a mask of its own'}")
        shapes = [tuple(x.shape) for x in (query, key, value)]
        if any(len(s) != 4 or (s[0], s[2]) != (1, step.layout.num_tokens) for s in shapes):
            raise Unsupported(f"attention takes the shapes {shapes}")
        scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
        layer = Layer(query, key, value, scale, sliding_window or 0, float(softcap or 0))
        layer.allocate(cache.num_pages + 1)
        cache.layers.append(layer)
        cache.attends.append(reference.attend)
    layer, attend = cache.layers[cache.calls], cache.attends[cache.calls]
    cache.calls += 1
    if s_aux is not None:  # taken from each call, since offloaded weights come and go
        layer.sinks = s_aux.float().contiguous()
    if not query.dtype == key.dtype == value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    return attend(query, key, value, layer, step.on(layer.device)), None


AttentionInterface.register(IMPLEMENTATION, _attention)
