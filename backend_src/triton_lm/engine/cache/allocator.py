"""The interface that every kind of cache has."""

from collections.abc import Iterable

from ..batch import Batch
from ..sequence import Sequence


class Allocator:
    """The defaults are those of a cache that needs nothing. Orders for the executor go in `batch`.

    A prefix is named by the hashes of its full blocks, in order. All allocators take their blocks
    from one pool, so each says how many it needs, and the manager looks whether the sum is there.
    """

    def match(self, sequence: Sequence, prefix: Iterable[bytes]) -> list[bytes]:
        """The longest start of this prefix that is worth trying for a waiting sequence."""
        return list(prefix)

    def can_resume(self, prefix: list[bytes]) -> bool:
        """Whether a sequence could go on from the very end of a start of what `match` gave."""
        return True

    def blocks_to_admit(self, sequence: Sequence, prefix: list[bytes]) -> int:
        return 0

    def admit(self, sequence: Sequence, prefix: list[bytes], batch: Batch) -> None:
        """Give it what the prefix holds. `grow` follows, once every allocator has done so."""

    def blocks_to_grow(self, sequence: Sequence) -> int:
        return 0

    def grow(self, sequence: Sequence) -> None:
        """Give it room for its next tokens. Lower its `capacity` if not all of them have room."""

    def blocks_to_fork(self, parent: Sequence) -> int:
        return 0

    def fork(self, parent: Sequence, child: Sequence, batch: Batch) -> None:
        """Give the child what its parent has computed."""

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Where its next chunk must end, if that is before `end`."""
        return end

    def on_chunk(self, sequence: Sequence, end: int, batch: Batch) -> None:
        """The batch will compute its tokens up to `end`."""

    def cached_blocks(self, digest: bytes) -> list[int]:
        """The blocks that are indexed under one hash."""
        return []

    def on_full_block(self, sequence: Sequence, number: int, batch: Batch) -> None:
        """The batch fills this one of its blocks, whose hash it now has.

        Another sequence may use it in the same step, as a layer writes all keys before it reads.
        """

    def on_batch(self, batch: Batch) -> None:
        """The batch is complete."""

    def free(self, sequence: Sequence, batch: Batch) -> None:
        """The sequence stops running."""

    def undo(self, failed: Batch, batch: Batch) -> None:
        """Forget what a step that failed should have done."""
