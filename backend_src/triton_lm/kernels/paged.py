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
    """A packed batch on the host: T tokens of S sequences, one after another with no padding."""

    token_ids: NDArray[np.int64]  # [T]
    positions: NDArray[np.int64]  # [T]
    loras: NDArray[np.int64]  # [T] the number of each token's LoRA, or 0
    slot_mapping: NDArray[np.int64]  # [T] each token's place in the cache: block * size + offset
    logit_rows: NDArray[np.int64]  # the tokens whose logits are wanted
    query_starts: NDArray[np.int64]  # [S + 1] where each sequence starts among the T
    lengths: NDArray[np.int64]  # [S] cached plus new tokens
    table_starts: NDArray[np.int64]  # [S] where each sequence starts in `block_tables`
    block_tables: NDArray[np.int64]  # comes last, since only its size varies in a graph

    def flatten(self) -> NDArray[np.int64]:
        return np.concatenate([*vars(self).values()])


class PackedBatch:
    """A Layout's arrays on a device, as views of `flat`, which holds its `flatten()`."""

    def __init__(self, layout: Layout, flat: Tensor) -> None:
        self.layout, self._flat = layout, flat
        self.num_tokens, self.num_sequences = len(layout.token_ids), len(layout.lengths)
        (
            self.token_ids,
            self.positions,
            self.loras,
            self.slot_mapping,
            self.logit_rows,
            self.query_starts,
            self.lengths,
            self.table_starts,
            self.block_tables,
        ) = flat.tensor_split(np.cumsum([*map(len, vars(layout).values())])[:-1].tolist())
        self._copies: dict[torch.device, PackedBatch] = {}

    def on(self, device: torch.device) -> "PackedBatch":
        """This batch for a layer that the device map put on another device."""
        if device == self._flat.device:
            return self
        if device not in self._copies:
            self._copies[device] = PackedBatch(self.layout, self._flat.to(device))
        return self._copies[device]

    @cached_property
    def is_decoding(self) -> bool:
        """Whether each sequence has exactly one token."""
        return bool((np.diff(self.layout.query_starts) == 1).all())

    @cached_property
    def blocks_and_offsets(self) -> tuple[Tensor, Tensor]:
        return self.slot_mapping // BLOCK_SIZE, self.slot_mapping % BLOCK_SIZE


class AttentionLayer:
    """One attention layer's settings, and its part of the cache."""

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

    @property
    def block_bytes(self) -> int:
        return self.kv_heads * BLOCK_SIZE * (self.key_size + self.value_size) * self.dtype.itemsize

    def allocate(self, num_blocks: int) -> None:
        """The memory is not filled, so the OS backs only blocks in use. It may hold NaN."""

        def pool(*shape: int) -> Tensor:
            return torch.empty(
                num_blocks, self.kv_heads, *shape, dtype=self.dtype, device=self.device
            )

        self.values = pool(BLOCK_SIZE, self.value_size)
        if self.device.type == "cpu":  # the CPU kernel scores a block's 16 keys at once
            self.keys = pool(self.key_size, BLOCK_SIZE).transpose(2, 3)
        else:
            self.keys = pool(BLOCK_SIZE, self.key_size)

    def write(self, k: Tensor, v: Tensor, batch: PackedBatch) -> None:
        blocks, offsets = batch.blocks_and_offsets
        self.keys[blocks, :, offsets] = k[0].transpose(0, 1).to(self.dtype)
        self.values[blocks, :, offsets] = v[0].transpose(0, 1).to(self.dtype)

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        sources, targets = sources.to(self.device), targets.to(self.device)
        self.keys[targets], self.values[targets] = self.keys[sources], self.values[sources]
