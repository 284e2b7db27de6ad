"""The interface that every kind of cache has."""

from collections.abc import Iterable

from ..batch import Batch
from ..sequence import Sequence


class Allocator:
    """The defaults are those of a cache that needs nothing. Orders for the executor go in `batch`.

    A prefix is named by the hashes of its full blocks, in order.
    """

    def match(self, sequence: Sequence, prefix: Iterable[bytes]) -> list[bytes]:
        """The longest start of this prefix from which a waiting sequence could go on."""
        return list(prefix)

    def can_admit(self, sequence: Sequence, prefix: list[bytes]) -> bool:
        return True

    def admit(self, sequence: Sequence, prefix: list[bytes], batch: Batch) -> None:
        """Every allocator has matched `prefix`, and has room."""

    def can_fork(self, parent: Sequence) -> bool:
        return True

    def fork(self, parent: Sequence, child: Sequence, batch: Batch) -> None:
        """Give the child what its parent has computed."""

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Where its next chunk must end, if that is before `end`."""
        return end

    def on_chunk(self, sequence: Sequence, end: int, batch: Batch) -> None:
        """The batch will compute its tokens up to `end`."""

    def on_batch(self, batch: Batch) -> None:
        """The batch is complete."""

    def free(self, sequence: Sequence, batch: Batch) -> None:
        """The sequence stops running."""

    def undo(self, failed: Batch, batch: Batch) -> None:
        """Forget what a step that failed should have done."""
