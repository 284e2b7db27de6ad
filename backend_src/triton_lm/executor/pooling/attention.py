"""Attention over whole texts. Nothing is cached: all layers write to one step's scratch blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ...kernels.paged import AttentionLayer, PackedBatch, empty_blocks
from ...kernels.table import Kernels
from ...loading.self_check import Unsupported
from ..runners.masks import read_note, write_note
from ..runners.paged_cache import unknown_arguments

IMPLEMENTATION = "triton_lm_pooling"  # our name among transformers' attention functions
WITH_NOTES = "triton_lm_pooling_with_notes"  # for the first forward; see runners/masks.py


class WholeTextAttention:
    """It learns the layers from the first forward, and then knows them by the order of calls."""

    def __init__(self, kernels: Kernels, num_blocks: int) -> None:
        self.layers: list[AttentionLayer] = []
        self.num_blocks = num_blocks
        self._kernels = kernels
        self._scratch: dict[int, Tensor] = {}  # by the size of a block

    @contextmanager
    def serving(self, batch: PackedBatch) -> Iterator[None]:
        self._batch = batch
        self._calls = 0
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> Tensor:
        if any(
            x.ndim != 4 or (len(x), x.shape[2]) != (1, self._batch.num_tokens) for x in (q, k, v)
        ):
            raise Unsupported(f"attention takes the shapes {[tuple(x.shape) for x in (q, k, v)]}")
        if self._calls == len(self.layers):
            self._add_layer(_describe(module, q, k, v, **given))
        layer = self.layers[self._calls]
        self._calls += 1
        attend = self._kernels.attention(layer)
        return attend(q.to(v.dtype), k.to(v.dtype), v, layer, self._batch)

    def _add_layer(self, layer: AttentionLayer) -> None:
        size = layer.block_bytes
        if size not in self._scratch:
            self._scratch[size] = empty_blocks(self.num_blocks, size, layer.device)
        layer.place(self._scratch[size])
        self.layers.append(layer)


def _describe(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    deterministic: bool = False,  # ModernBERT passes it, for training
    **others: Any,
) -> AttentionLayer:
    unknown = unknown_arguments(others)
    noted = read_note(attention_mask)
    if unknown or (attention_mask is not None and noted is None):
        raise Unsupported(f"attention takes {', '.join(unknown) or 'a mask of its own'}")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    scale = q.shape[-1] ** -0.5 if scaling is None else float(scaling)
    layer = AttentionLayer(q, k, v, scale, sliding_window or 0, float(softcap or 0))
    layer.is_two_way = not is_causal
    if noted and noted.size:  # a two-way mask's size leaves out the token itself
        layer.window = noted.size + layer.is_two_way
        layer.is_chunked = noted.is_chunked
    if layer.is_two_way and layer.window:
        layer.most_ahead = layer.window - 1
    if s_aux is not None:
        layer.sinks = s_aux.to(torch.float32).contiguous()
    return layer


_current: ContextVar[WholeTextAttention] = ContextVar("the attention of a model that pools")


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, **given: Any
) -> tuple[Tensor, None]:
    return _current.get().attend(module, q, k, v, given | {"attention_mask": attention_mask}), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionInterface.register(WITH_NOTES, _attention)
AttentionMaskInterface.register(WITH_NOTES, write_note)
