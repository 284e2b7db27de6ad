"""The paged cache of a whole model, and the function through which transformers reaches it."""

from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ...kernels.blocks import blocks_for
from ...kernels.paged import AttentionLayer, PackedBatch, empty_blocks
from ...kernels.reference.attention import Attend
from ...kernels.table import Kernels
from ...loading.self_check import Unsupported
from ..cache_spec import CacheConfig, PagedSpec
from ..step import Chunk
from .layer_groups import in_groups
from .masks import Window, read_note, write_note
from .score_biases import is_key_bias, with_key_bias

IMPLEMENTATION = "triton_lm"  # our name among transformers' attention functions
WITH_NOTES = "triton_lm_with_notes"  # the same, but the model gets notes for masks; see masks.py

# Arguments that models pass along and that do not change what attention computes.
_HARMLESS_ARGUMENTS = {
    *("dropout", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


def unknown_arguments(given: dict[str, Any]) -> list[str]:
    """The names of those that may change what attention computes."""
    return [name for name in given if name not in _HARMLESS_ARGUMENTS and given[name] is not None]


class PagedCache:
    """It learns the layers from the first forward, and then knows them by the order of calls."""

    def __init__(self, num_blocks: int, kernels: Kernels) -> None:
        self.layers: list[AttentionLayer] = []
        self.config = CacheConfig((), num_blocks)  # until the layers are known, all are one group
        self.kernels = kernels
        self.calls = 0
        self.has_all_notes = True  # whether each layer's window was read from its mask
        self._shared: dict[torch.device, Tensor] = {}  # the blocks, where there are several groups

    @property
    def scratch_block(self) -> int:
        """One block beyond those that the engine hands out, for a graph's fillers to write to."""
        return self.config.num_blocks

    @property
    def attention_functions(self) -> set[Attend]:
        return set(map(self.kernels.attention, self.layers))

    def specs(self, context: int) -> list[PagedSpec]:
        specs = [
            PagedSpec(str(layer.device), layer.block_bytes, window=layer.window)
            for layer in self.layers
        ]
        return in_groups(specs, context)

    def allocate(self, config: CacheConfig) -> None:
        """The first of its specs are those of our layers."""
        self.config = config
        self._shared.clear()
        if config.num_groups == 1:
            for layer in self.layers:
                layer.allocate(config.num_blocks + 1)
            return
        for device in {layer.device for layer in self.layers}:
            block_bytes = config.block_bytes_on(str(device))
            self._shared[device] = empty_blocks(config.num_blocks + 1, block_bytes, device)
        taken = Counter[tuple[torch.device, int]]()  # of a block's bytes
        for layer, spec in zip(self.layers, config.specs, strict=False):
            layer.group = spec.group
            start = taken[layer.device, layer.group]
            layer.place(self._shared[layer.device][:, start : start + layer.block_bytes])
            taken[layer.device, layer.group] += layer.block_bytes

    def narrow(self, dtype: torch.dtype) -> None:
        """Store keys and values in `dtype` from now on, though the model computes them in fp32."""
        for layer in self.layers:
            layer.dtype = dtype
        self.allocate(self.config)

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        for memory in self._shared.values() or (layer.memory for layer in self.layers):
            memory[targets.to(memory.device)] = memory[sources.to(memory.device)]

    def most_blocks(self, context: int, chunk_size: int) -> int:
        """In one sequence's tables, during a step."""
        windows = self.config.windows
        for_chunk = windows.num_groups * (blocks_for(chunk_size) + 1) if windows else 0
        return min(self.config.blocks_for(context) + for_chunk, self.config.num_blocks)

    def first_chunk(self, token_ids: list[int], num_logits: int, lora: int) -> Chunk:
        """The start of a sequence, in the cache's first blocks."""
        count = blocks_for(len(token_ids))
        blocks = array("q", range(count * self.config.num_groups))
        num_whole = count if self.config.keeps_whole_context else 0
        table = blocks[:num_whole]
        return Chunk(token_ids, 0, num_logits, table, lora=lora, window_table=blocks[num_whole:])

    @contextmanager
    def serving(self, batch: PackedBatch) -> Iterator[None]:
        # Some models drop extra keyword arguments, so the batch cannot travel as one.
        self.calls = 0
        token = _current.set((self, batch))
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[tuple[PagedCache, PackedBatch]] = ContextVar("the packed runner's batch")


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    cache, batch = _current.get()  # only a packed runner may call this model
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    if attention_mask is not None and is_key_bias(attention_mask, query):
        query, key = with_key_bias(query, key, attention_mask, scale)
        attention_mask = None
    if cache.calls == len(cache.layers):
        causal = others.pop("is_causal", None) is not False
        unknown = unknown_arguments(others)
        noted = read_note(attention_mask)
        if unknown or (attention_mask is not None and noted is None) or not causal:
            raise Unsupported(f"attention takes {', '.join(unknown) or 'a mask of its own'}")
        shapes = [tuple(x.shape) for x in (query, key, value)]
        if any(len(s) != 4 or (s[0], s[2]) != (1, batch.num_tokens) for s in shapes):
            raise Unsupported(f"attention takes the shapes {shapes}")
        cache.has_all_notes &= noted is not None
        window = noted if noted and noted.size else Window(sliding_window or 0, is_chunked=False)
        layer = AttentionLayer(query, key, value, scale, window.size, float(softcap or 0))
        layer.is_chunked = window.is_chunked
        if alibi_slopes is not None:
            layer.slopes = alibi_slopes.to(layer.device).reshape(layer.heads).contiguous()
        layer.allocate(cache.config.num_blocks + 1)
        cache.layers.append(layer)
    layer = cache.layers[cache.calls]
    cache.calls += 1
    if s_aux is not None:  # taken from each call, since offloaded weights come and go
        layer.sinks = s_aux.float().contiguous()
    if not query.dtype == key.dtype == value.dtype:
        query = query.to(value.dtype)
        key = key.to(value.dtype)
    attend = cache.kernels.attention(layer)
    return attend(query, key, value, layer, batch.on(layer.device, layer.group)), None


AttentionInterface.register(IMPLEMENTATION, paged_attention)
AttentionInterface.register(WITH_NOTES, paged_attention)
AttentionMaskInterface.register(WITH_NOTES, write_note)
