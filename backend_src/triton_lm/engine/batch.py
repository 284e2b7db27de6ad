"""What one step will do."""

from collections import defaultdict
from dataclasses import dataclass, field

from ..executor.step import Chunk
from .sequence import Sequence

Copies = dict[Sequence, tuple[int, int]]  # a source and a target, by the sequence that needs them


@dataclass
class Batch:
    """The scheduler adds the chunks, and the cache's allocators the rest. See ForwardInput."""

    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    started: set[Sequence] = field(default_factory=set)  # these have just got their slots
    block_copies: defaultdict[Sequence, list[tuple[int, int]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    state_copies: Copies = field(default_factory=dict)
    freed_states: set[int] = field(default_factory=set)
    snapshot_loads: Copies = field(default_factory=dict)
    snapshot_saves: dict[int, int] = field(default_factory=dict)
    indexed_blocks: list[int] = field(default_factory=list)  # this step fills them

    @property
    def num_tokens(self) -> int:
        return sum(chunk.cost for chunk in self.chunks.values())
