"""Where a packed batch's tokens write and read entries. No shape here depends on a length."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ....kernels.blocks import BLOCK_SIZE
from ....kernels.paged import PackedBatch
from ....kernels.sparse import EntryLayer, Span

Method = TypeVar("Method", bound=Callable[..., Any])


def _once(method: Method) -> Method:
    """All layers of a step share the result. functools.cache would keep it after the step."""

    @wraps(method)
    def remembered(self: "Places", *arguments: Any) -> Any:
        key = method, arguments
        if key not in self.known:
            self.known[key] = method(self, *arguments)
        return self.known[key]

    return cast(Method, remembered)


class Places:
    def __init__(self, batch: PackedBatch, scratch_block: int) -> None:
        self.known: dict[object, Any] = {}
        self._batch = batch
        self._scratch_block = scratch_block

    def write(self, layer: EntryLayer, new: Tensor) -> None:
        """`new` is [N, kv_heads, width]: an entry for each token, or for each of `group_ends`."""
        layer.entries[self._slots(layer.device, layer.group, layer.rate)] = new.to(layer.dtype)

    def visible(self, layer: EntryLayer) -> Span:
        """The entries in each token's window that are complete once that token is computed."""
        batch = self._batch.on(layer.device, layer.group)
        table_starts = self._table_starts(layer.device, layer.group)
        first, counts = self._range(layer.device, layer.rate, layer.window)
        return Span(layer, batch.block_tables, table_starts, first, counts)

    def groups(self, layer: EntryLayer, rate: int) -> Tensor:
        """[N, window, width]: the window of entries up to each of `group_ends`."""
        return layer.entries[self._windows(layer.device, layer.group, rate, layer.window)][:, :, 0]

    @_once
    def group_starts(self, device: torch.device, rate: int) -> Tensor:
        """[N] the position at which each of these groups starts."""
        return self._batch.on(device).positions[self.group_ends(device, rate)] // rate * rate

    @_once
    def group_ends(self, device: torch.device, rate: int) -> Tensor:
        """[N] the tokens that end a group of `rate`, then others, up to the most there can be."""
        batch = self._batch.on(device)
        most = batch.num_tokens // rate + batch.num_sequences
        return ((batch.positions + 1) % rate).argsort(stable=True)[:most]

    @_once
    def unfinished(self, device: torch.device, rate: int) -> tuple[Tensor, Tensor]:
        """The first position and the length of the group of `rate` that each token leaves open."""
        lengths = self._batch.on(device).positions + 1
        return lengths // rate * rate, lengths % rate

    @_once
    def _slots(self, device: torch.device, group: int, rate: int) -> tuple[Tensor, Tensor]:
        batch = self._batch.on(device, group)
        blocks, offsets = batch.blocks_and_offsets
        if rate == 1:
            return blocks, offsets
        ends = self.group_ends(device, rate)
        is_end = (batch.positions[ends] + 1) % rate == 0
        return blocks[ends].masked_fill(~is_end, self._scratch_block), offsets[ends] // rate

    @_once
    def _table_starts(self, device: torch.device, group: int) -> Tensor:
        batch = self._batch.on(device, group)
        tokens = torch.arange(batch.num_tokens, device=device)
        return batch.table_starts[torch.searchsorted(batch.query_starts[1:], tokens, right=True)]

    @_once
    def _range(self, device: torch.device, rate: int, window: int) -> tuple[Tensor, Tensor]:
        complete = (self._batch.on(device).positions + 1) // rate
        counts = complete.clamp(max=window) if window else complete
        return complete - counts, counts

    @_once
    def _windows(
        self, device: torch.device, group: int, rate: int, window: int
    ) -> tuple[Tensor, Tensor]:
        """Before a sequence's start its first token repeats, and the model gives it no weight."""
        batch = self._batch.on(device, group)
        ends = self.group_ends(device, rate)[:, None]
        steps_back = torch.arange(1 - window, 1, device=device)
        positions = (batch.positions[ends] + steps_back).clamp(min=0)
        in_tables = self._table_starts(device, group)[ends] + positions // BLOCK_SIZE
        return batch.block_tables[in_tables], positions % BLOCK_SIZE
