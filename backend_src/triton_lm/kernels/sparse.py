"""What the kernels of sparse attention read: paged entries, and which of them each token sees."""

from typing import NamedTuple

import torch
from torch import Tensor

from .blocks import BLOCK_SIZE
from .paged import AttentionLayer

_ALIGNMENT = 64  # bytes; other layers lie behind this one in a block


class EntryLayer(AttentionLayer):
    """A part of the cache that has one entry for every `rate` tokens, read in any order.

    An entry is a key followed by its value, for each head. It lies in the block of its last token,
    so it depends on no token beyond that block, and is shared, copied and taken back with it.
    """

    entries: Tensor  # [blocks, entries in a block, kv_heads, width]

    def __init__(self, new: Tensor, value_size: int, value_start: int, rate: int, window: int):
        """Takes its shapes, dtype and device from some entries [N, kv_heads, width].

        With a `value_start` of 0, the start of a key is also its value.
        """
        heads = new.transpose(0, 1)[None]
        keys = heads[..., :value_start] if value_start else heads
        super().__init__(keys, keys, heads[..., :value_size], 1.0, window)
        self.width = new.shape[2]
        self.value_start = value_start
        self.rate = rate
        self._per_block = -(-BLOCK_SIZE // rate)

    @property
    def block_bytes(self) -> int:
        size = self._per_block * self.kv_heads * self.width * self.dtype.itemsize
        return -(-size // _ALIGNMENT) * _ALIGNMENT

    def place(self, memory: Tensor) -> None:
        self.memory = memory
        used = memory.view(self.dtype)[:, : self._per_block * self.kv_heads * self.width]
        self.entries = used.unflatten(1, (self._per_block, self.kv_heads, self.width))


class Span(NamedTuple):
    """The entries of one layer that each of T tokens sees, by their numbers in its sequence."""

    layer: EntryLayer
    block_tables: Tensor
    table_starts: Tensor  # [T] where each token's table starts in those
    first: Tensor  # [T]
    counts: Tensor  # [T] it sees this many entries from `first` on,
    chosen: Tensor | None = None  # or else the first so many of these: int32 [T, K]

    def of_tokens(self, tokens: slice | Tensor) -> "Span":
        return self._replace(
            table_starts=self.table_starts[tokens],
            first=self.first[tokens],
            counts=self.counts[tokens],
            chosen=None if self.chosen is None else self.chosen[tokens],
        )

    def narrowed_to(self, chosen: Tensor) -> "Span":
        return self._replace(chosen=chosen, counts=self.counts.clamp(max=chosen.shape[1]))

    def gather(self, length: int) -> tuple[Tensor, Tensor]:
        """Entries [T, length, kv_heads, width], and which [T, length] are seen. Others are 0."""
        columns = torch.arange(length, device=self.counts.device)
        is_seen = columns < self.counts[:, None]
        numbers = self.first[:, None] + columns if self.chosen is None else self.chosen[:, :length]
        last_tokens = (numbers + 1) * self.layer.rate - 1
        in_tables = (self.table_starts[:, None] + last_tokens // BLOCK_SIZE) * is_seen
        rows = last_tokens % BLOCK_SIZE // self.layer.rate
        entries = self.layer.entries[self.block_tables[in_tables], rows]
        return entries.masked_fill_(~is_seen[..., None, None], 0), is_seen
