"""The layout of linear.h: a matrix [outputs, inputs] as panels of neighbouring outputs."""

import mmap
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import library

_WIDEST = 64  # as in linear.h
_AT_ONCE = 1 << 20  # this many weights, so that a large matrix is never copied whole


class _Arena:
    """Memory in huge pages, so that a pass over the weights does not miss the TLB every 4 KB."""

    _REGION = 64 << 20

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        aligned = -(-size // 64) * 64
        if aligned > len(self._rest):
            region = mmap.mmap(-1, max(aligned, self._REGION), mmap.MAP_PRIVATE)
            with suppress(OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(region, dtype=torch.uint8)
        place, self._rest = self._rest[:size], self._rest[aligned:]
        return place.view(dtype)


_ARENA = _Arena()


def row_slices(outputs: int, inputs: int) -> list[slice]:
    """Parts of a matrix that are small enough to convert at once. Each holds whole tiles."""
    height = max(1, _AT_ONCE // inputs // _WIDEST) * _WIDEST
    return [slice(start, start + height) for start in range(0, outputs, height)]


class Panels:
    """Memory of the shape [panels, steps, panel], or [panels, steps, panel, 2] for pairs."""

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, paired: bool = False) -> None:
        self._outputs, self._inputs = outputs, inputs
        self._panel = library.load().instruction_set.panel
        count, lanes = -(-outputs // _WIDEST) * _WIDEST // self._panel, self._panel // 2
        self.steps = -(-inputs // library.RUN) * library.RUN // 2 if paired else inputs
        self.memory = _ARENA.take(count * self._panel * self.steps * (1 + paired), dtype)
        if dtype == torch.bfloat16 and not paired:  # a panel's two vectors are interleaved
            steps = self.memory.view(count, self.steps, lanes, 2, 1).transpose(2, 3)
        else:
            steps = self.memory.view(count, self.steps, 2, lanes, 1 + paired)
        self._rows = steps.permute(0, 2, 3, 1, 4)  # [panels, 2, lanes, steps, 1 or 2]
        # For `read`: where each row starts, and a view that has a row at every such place.
        shape, strides = self._rows.shape, self._rows.stride()
        panel, half, lane = (torch.arange(shape[i]) * strides[i] for i in range(3))
        self._starts = (panel[:, None, None] + half[:, None] + lane).flatten()[:outputs]
        places = int(self._starts.max()) + 1
        self._row_at = self.memory.as_strided((places, *shape[3:]), (1, *strides[3:]))

    def fill(self, rows_of: Callable[[slice], Tensor]) -> "Panels":
        for part in row_slices(self._outputs, self._inputs):
            target = self._rows[part.start // self._panel : part.stop // self._panel]
            rows = rows_of(part)
            height, width = len(target) * self._panel, target[0, 0, 0].numel()
            padded = pad(rows, (0, width - rows.shape[1], 0, height - len(rows)))
            target.copy_(padded.reshape(target.shape))
        return self

    def read(self, ids: Tensor) -> Tensor:
        """[..., inputs]: the rows with these ids."""
        return self._row_at[self._starts[ids]].flatten(-2)[..., : self._inputs]
