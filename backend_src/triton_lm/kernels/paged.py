"""What every attention kernel reads: one layer's paged cache, and the batch as flat arrays."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .blocks import BLOCK_SIZE


@dataclass(frozen=True)
class Layout:
    """A packed batch on the host: T tokens of S sequences, one after another with no padding.

    Each of the G groups of layers has blocks of its own. A table may lack those behind its window,
    and then starts before its first entry.
    """

    token_ids: NDArray[np.int64]  # [T]
    positions: NDArray[np.int64]  # [T]
    model_positions: NDArray[np.int64]  # [T] as the model counts, if an image takes fewer
    ahead: NDArray[np.int64]  # [T] how many later tokens each one sees in a two-way layer
    loras: NDArray[np.int64]  # [T] the number of each token's LoRA, or 0
    slot_mapping: NDArray[np.int64]  # [G, T] a token's place: block * size + offset
    logit_rows: NDArray[np.int64]  # the tokens whose logits are wanted
    query_starts: NDArray[np.int64]  # [S + 1] where each sequence starts among the T
    lengths: NDArray[np.int64]  # [S] cached plus new tokens
    table_starts: NDArray[np.int64]  # [G, S] where a sequence starts in `block_tables`
    state_chunks: NDArray[np.int64]  # [sequences, fields] for recurrent layers; see StateChunk
    block_tables: NDArray[np.int64]  # comes last, since only its size varies in a graph

    def flatten(self) -> NDArray[np.int64]:
        return np.concatenate([*vars(self).values()], axis=None)


class PackedBatch:
    """A Layout's arrays for one group, as views of `flat`: its `flatten()`, on a device."""

    def __init__(self, layout: Layout, flat: Tensor, group: int = 0) -> None:
        self.layout = layout
        self.group = group
        self.num_tokens = len(layout.token_ids)
        self.num_sequences = len(layout.lengths)
        self._flat = flat
        ends = np.cumsum([array.size for array in vars(layout).values()])
        (
            self.token_ids,
            self.positions,
            self.model_positions,
            self.ahead,
            self.loras,
            slot_mapping,
            self.logit_rows,
            self.query_starts,
            self.lengths,
            table_starts,
            state_chunks,
            self.block_tables,
        ) = flat.tensor_split(ends[:-1].tolist())
        self.slot_mapping = slot_mapping.view(layout.slot_mapping.shape)[group]
        self.table_starts = table_starts.view(layout.table_starts.shape)[group]
        self.state_chunks = state_chunks.view(layout.state_chunks.shape)
        self._variants: dict[tuple[torch.device, int], PackedBatch] = {}

    def on(self, device: torch.device, group: int = 0) -> "PackedBatch":
        """This batch for a layer of another group, or one that lies on another device."""
        if device == self._flat.device and group == self.group:
            return self
        if (device, group) not in self._variants:
            flat = self.on(device)._flat if group else self._flat.to(device)
            self._variants[device, group] = PackedBatch(self.layout, flat, group)
        return self._variants[device, group]

    def add_copy(self, flat: Tensor) -> None:
        """Let `on` use `flat`, which holds the same values on another device."""
        self._variants[flat.device, 0] = PackedBatch(self.layout, flat)

    @cached_property
    def is_decoding(self) -> bool:
        """Whether each sequence has exactly one token."""
        return bool((np.diff(self.layout.query_starts) == 1).all())

    @cached_property
    def blocks_and_offsets(self) -> tuple[Tensor, Tensor]:
        return self.slot_mapping // BLOCK_SIZE, self.slot_mapping % BLOCK_SIZE


class AttentionLayer:
    """One attention layer's settings, and its part of the cache."""

    memory: Tensor  # the bytes of which the next two are views
    keys: Tensor  # [blocks, kv_heads, BLOCK_SIZE, key_size]
    values: Tensor  # [blocks, kv_heads, BLOCK_SIZE, value_size]

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, softcap: float = 0.0
    ) -> None:
        """Takes its shapes, dtype and device from one call's [1, heads, tokens, size] tensors."""
        self.heads, self.kv_heads = q.shape[1], k.shape[1]
        self.key_size, self.value_size = k.shape[3], v.shape[3]
        self.dtype, self.device = v.dtype, v.device  # of the cache
        self.scale, self.window, self.softcap = scale, window, softcap  # 0 is off
        self.sinks: Tensor | None = None  # [heads] fp32 logits that take weight and add nothing
        self.slopes: Tensor | None = None  # [heads] fp32; ALiBi takes slope * |distance| off scores
        self.is_chunked = False  # whether the window restarts at each multiple of its size
        self.is_two_way = False  # whether a token also sees the `ahead` tokens that follow it
        self.most_ahead = 0  # a limit on those, as the later half of a symmetric window; 0 is off
        self.group = 0  # whose row of a Layout it reads

    @property
    def block_bytes(self) -> int:
        return self.kv_heads * BLOCK_SIZE * (self.key_size + self.value_size) * self.dtype.itemsize

    def allocate(self, num_blocks: int) -> None:
        """Give it blocks that no other layer shares."""
        self.place(empty_blocks(num_blocks, self.block_bytes, self.device))

    def place(self, memory: Tensor) -> None:
        """Keep the cache in uint8 [blocks, block_bytes], whose rows may lie any distance apart."""
        self.memory = memory
        sizes = [self.kv_heads * BLOCK_SIZE * size for size in (self.key_size, self.value_size)]
        keys, values = memory.view(self.dtype).split(sizes, 1)
        self.values = values.unflatten(1, (self.kv_heads, BLOCK_SIZE, self.value_size))
        if self.device.type == "cpu":  # the CPU kernel scores a block's 16 keys at once
            self.keys = keys.unflatten(1, (self.kv_heads, self.key_size, BLOCK_SIZE)).mT
        else:
            self.keys = keys.unflatten(1, (self.kv_heads, BLOCK_SIZE, self.key_size))

    def write(self, k: Tensor, v: Tensor, batch: PackedBatch) -> None:
        blocks, offsets = batch.blocks_and_offsets
        self.keys[blocks, :, offsets] = k[0].transpose(0, 1).to(self.dtype)
        self.values[blocks, :, offsets] = v[0].transpose(0, 1).to(self.dtype)


def empty_blocks(num_blocks: int, block_bytes: int, device: torch.device) -> Tensor:
    """The memory is not filled, so the OS backs only blocks in use. It may hold NaN."""
    return torch.empty(num_blocks, block_bytes, dtype=torch.uint8, device=device)
