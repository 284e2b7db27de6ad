"""The layout of tile.h: a matrix [outputs, inputs] as panels of neighbouring outputs."""

import mmap
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import library

_WIDEST = 64  # as in tile.h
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

    def __init__(
        self,
        outputs: int,
        inputs: int,
        dtype: torch.dtype,
        paired: bool = False,
        interleaved: int = 0,
    ) -> None:
        """A step has two vectors. If `interleaved`, they take turns, with that many lanes each."""
        self._outputs = outputs
        self._inputs = inputs
        self._panel = library.load().instruction_set.panel
        count = -(-outputs // _WIDEST) * _WIDEST // self._panel
        lanes = self._panel // 2
        turn = interleaved or lanes
        self.steps = inputs // (1 + paired)
        self.memory = _ARENA.take(count * self._panel * inputs, dtype)
        steps = self.memory.view(count, self.steps, lanes // turn, 2, turn, 1 + paired)
        self._rows = steps.permute(0, 3, 2, 4, 1, 5)  # [panels, 2, turns, turn, steps, 1 or 2]
        # For `read`: where each row starts, and a view that has a row at every such place.
        shape = self._rows.shape
        strides = self._rows.stride()
        starts = torch.tensor(0)
        for size, stride in zip(shape[:4], strides[:4], strict=True):
            starts = starts[..., None] + torch.arange(size) * stride
        self._starts = starts.flatten()[:outputs]
        places = int(self._starts.max()) + 1
        self._row_at = self.memory.as_strided((places, *shape[4:]), (1, *strides[4:]))

    def fill(self, rows_of: Callable[[slice], Tensor]) -> "Panels":
        """Rows that are too short are filled with zeros."""
        for part in row_slices(self._outputs, self._inputs):
            target = self._rows[part.start // self._panel : part.stop // self._panel]
            rows = rows_of(part)
            height = len(target) * self._panel
            if rows.shape != (height, self._inputs):
                rows = pad(rows, (0, self._inputs - rows.shape[1], 0, height - len(rows)))
            source = rows.reshape(target.shape)
            for vector in range(2):  # at once, torch's innermost loop might be over these two
                target[:, vector].copy_(source[:, vector])
        return self

    def read(self, ids: Tensor) -> Tensor:
        """[..., inputs]: the rows with these ids."""
        return self._row_at[self._starts[ids]].flatten(-2)
