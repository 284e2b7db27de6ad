"""A slot is a running sequence's row in every table: sampling values, token counts and states."""

from ..batch import Batch
from ..sequence import Sequence
from .allocator import Allocator


class SlotAllocator(Allocator):
    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))
        self._room = size  # the free slots that no sequence has reserved for its forks

    def has_room(self, sequence: Sequence) -> bool:
        return self._room >= self._width(sequence)

    def admit(self, sequence: Sequence, prefix: list[bytes], batch: Batch) -> None:
        sequence.width = self._width(sequence)
        self._room -= sequence.width
        sequence.slot = self._free.pop()
        batch.started.add(sequence)

    def can_fork(self, parent: Sequence) -> bool:
        return parent.width > 1 or self._room > 0

    def fork(self, parent: Sequence, child: Sequence, batch: Batch) -> None:
        if parent.width > 1:  # it has reserved this slot
            parent.width -= 1
            self._room += 1
        self.admit(child, [], batch)
        assert parent.slot is not None and child.slot is not None
        batch.state_copies[child] = parent.slot, child.slot
        child.num_counted = parent.num_counted

    def free(self, sequence: Sequence, batch: Batch) -> None:
        assert sequence.slot is not None
        self._room += sequence.width
        self._free.append(sequence.slot)
        batch.freed_states.add(sequence.slot)
        batch.started.discard(sequence)
        batch.state_copies.pop(sequence, None)

    def undo(self, failed: Batch, batch: Batch) -> None:
        batch.freed_states |= failed.freed_states

    def _width(self, sequence: Sequence) -> int:
        """Forks that find no slot take turns, so no sequence waits for more than there are."""
        return min(sequence.width, self.size)
