"""One forward of a model with sparse attention: what it reaches in place of its past."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....kernels.paged import PackedBatch
from ....kernels.sparse import Span
from ....loading.self_check import Unsupported
from ..paged_cache import unknown_arguments
from .cache import SparseCache
from .latent import Latent
from .places import Places
from .scoring import IndexKeys


class Call(NamedTuple):
    """What one layer's attention has seen."""

    window: int
    is_sparse: bool  # whether chosen or compressed entries were among it


class Step:
    """Most of its methods have the names and the arguments of what they stand in for."""

    def __init__(
        self, cache: SparseCache, batch: PackedBatch, latents: dict[Any, Latent], context: int
    ) -> None:
        self.calls: list[Call] = []
        self._cache = cache
        self._places = Places(batch, cache.scratch_block)
        self._latents = latents
        self._context = context
        self._latest_keys: IndexKeys | None = None
        self._compressed: Span | None = None  # what this layer sees beside its window

    # transformers' Cache

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values  # they are written when attention is called

    def get_compression_tail(self, *_: Any, **__: Any) -> None:
        return None  # the states of unfinished groups are in the blocks

    def update_compressed_states(
        self, states: Tensor, *_: Any, group_size: int = 1, name: str = "indexer", **__: Any
    ) -> IndexKeys | Tensor:
        """`states` is [1, T, size], or [N, 1, size] for N groups."""
        size = states.shape[2]
        new = states.reshape(-1, 1, size)
        layer = self._cache.next_layer(new, value_size=size, rate=group_size)
        self._places.write(layer, new)
        if name == "indexer":
            self._latest_keys = IndexKeys(self._places.visible(layer))
            return self._latest_keys
        self._compressed = self._places.visible(layer)
        return states.new_empty((1, 0, size))  # the model joins these to its new keys

    # The functions of the modeling file

    def prepare_indexer_keys(self, keys: Tensor, *_: Any, **__: Any) -> Tensor:
        return keys  # there is no padding to remove

    def prepare_compression_groups(
        self, states: Tensor, *_: Any, group_size: int, overlap_groups: int = 0, **__: Any
    ) -> tuple[Tensor, None]:
        """[1, T, size] -> [N, 1, tokens, size]: a batch with one row for each group that ends."""
        new = states[0, :, None]
        layer = self._cache.next_layer(new, window=(1 + overlap_groups) * group_size)
        self._places.write(layer, new)
        return self._places.groups(layer, group_size)[:, None].to(states.dtype), None

    def group_counts(self, states: Tensor, group_size: int) -> Tensor:
        """The `attention_mask` of that batch, from which a compressor reads each group's start."""
        starts = self._places.group_starts(states.device, group_size)
        return starts[:, None].expand(-1, states.shape[1] + 1)

    def select_indexer_tokens(self, weights: Tensor, mask: Any, budget: int, **_: Any) -> Tensor:
        return self._choose(weights, budget)[None]

    def select_compression_indices(
        self, weights: Tensor, mask: Any, budget: int, group_size: int, **_: Any
    ) -> Tensor:
        if self._compressed:  # DeepSeek V4 attends to the chosen groups' compressed entries
            chosen = self._choose(weights, budget)
            self._compressed = self._compressed.narrowed_to(chosen)
            return chosen[None]
        groups = self._choose(weights, budget // group_size)  # and Qwen4 to their tokens
        offsets = torch.arange(group_size, dtype=groups.dtype, device=groups.device)
        return (groups[..., None] * group_size + offsets).flatten(1)[None]

    def build_attention_mask_from_topk(self, *_: Any, **__: Any) -> None:
        return None

    def build_selection_mask(self, chosen: Tensor, kv_length: int) -> Tensor:
        return chosen.new_empty((*chosen.shape[:2], 0), dtype=torch.bool)

    # transformers' attention function

    def attention(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        scaling: float,
        sliding_window: int | None = None,
        s_aux: Tensor | None = None,
        indices: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        unknown = unknown_arguments(others)
        if unknown or (attention_mask is not None and attention_mask.numel()):
            raise Unsupported(f"attention takes {', '.join(unknown) or 'a mask of its own'}")
        latent = self._latents.get(module)
        window = sliding_window or 0
        is_value_in_key = latent is not None or value is key
        tokens = self._cache_tokens(key, value, is_value_in_key, window)
        spans = [tokens] if indices is None else self._chosen_spans(tokens, indices[0])
        self.calls.append(Call(window, indices is not None or self._compressed is not None))
        if self._compressed:
            spans.append(self._compressed)
            self._compressed = None

        attend = self._cache.kernels.sparse.attend
        q = query[0].transpose(0, 1)
        sinks = None if s_aux is None else s_aux.float().contiguous()
        if latent:
            out = latent.values(attend(latent.queries(q), spans, scaling, sinks))
        else:
            out = attend(q, spans, scaling, sinks)
        return out.to(value.dtype)[None], None

    def _cache_tokens(self, key: Tensor, value: Tensor, is_value_in_key: bool, window: int) -> Span:
        """Both are [1, kv_heads, T, size]. Returns what each token would see without an indexer."""
        joined = key if is_value_in_key else torch.cat([key, value], -1)
        value_start = 0 if is_value_in_key else key.shape[3]
        new = joined[0].transpose(0, 1)
        layer = self._cache.next_layer(new, value.shape[3], value_start, window=window)
        self._places.write(layer, new)
        return self._places.visible(layer)

    @property
    def _index_keys(self) -> IndexKeys:
        """Those of the latest indexer, whose choice later layers may share."""
        if self._latest_keys is None:
            raise Unsupported("its indexer has no cache of its own")
        return self._latest_keys

    def _choose(self, weights: Tensor, budget: int) -> Tensor:
        keys = self._index_keys
        most = max(1, self._context // keys.span.layer.rate)
        choose = self._cache.kernels.sparse.choose
        return choose(keys.queries, weights[0].float(), keys.span, min(budget, most), most)

    def _chosen_spans(self, tokens: Span, chosen: Tensor) -> list[Span]:
        """Where whole groups are chosen, a token also sees the group that is still open."""
        rate = self._index_keys.span.layer.rate
        if rate == 1:
            return [tokens.narrowed_to(chosen)]
        start, length = self._places.unfinished(tokens.layer.device, rate)
        in_whole_groups = tokens._replace(counts=start)
        return [in_whole_groups.narrowed_to(chosen), tokens._replace(first=start, counts=length)]
