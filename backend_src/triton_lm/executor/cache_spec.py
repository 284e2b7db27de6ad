"""What each layer of a model remembers between steps, and so what the engine may do with it."""

import sys
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ..kernels.blocks import BLOCK_SIZE, blocks_for

_LEAST_CHUNK = 128  # beyond its window, a sequence has room for this many tokens of its prompt


@dataclass(frozen=True)
class CacheSpec:
    device: str
    block_bytes: int  # the memory that one block of tokens takes in this layer
    state_bytes: int = 0  # the memory that each running sequence takes, whatever its length
    window: int = 0  # it needs only this many latest tokens; 0 is all
    group: int = 0  # the layers of a group lie side by side in a block; see runners/layer_groups.py

    shareable: ClassVar[bool] = False  # sequences with the same prefix can use the same blocks
    splittable: ClassVar[bool] = False  # a prompt can be computed over several steps
    rewindable: ClassVar[bool] = False  # computed tokens can be taken back, as wrong drafts are


class PagedSpec(CacheSpec):
    """Keys and values for each token, in blocks that the engine hands out."""

    shareable = splittable = rewindable = True


class RecurrentSpec(CacheSpec):
    """A state of fixed size. A prefix can be reused where a snapshot of that state was kept."""

    shareable = splittable = True


class WholePromptStateSpec(CacheSpec):
    """A state of fixed size, whose layer is fast only for a sequence's first chunk."""


class RewindableStateSpec(RecurrentSpec):
    """It also keeps what the drafts of the latest chunk would change, so any of them can go."""

    rewindable = True


class OpaqueSpec(CacheSpec):
    """A cache that the runner keeps for itself. Its blocks only account for its memory."""


class CrossAttentionSpec(CacheSpec):
    """Keys and values of an encoder's output, computed once with the sequence's first chunk."""

    rewindable = True


class Windows(NamedTuple):
    """The groups of layers that free the blocks behind their window."""

    size: int  # in tokens
    num_groups: int

    @property
    def span(self) -> int:
        """The most blocks that a sequence must have in one group."""
        return blocks_for(self.size + _LEAST_CHUNK) + 1


@dataclass(frozen=True)
class CacheConfig:
    """The cache of a whole model. It can do only what every layer can."""

    specs: tuple[CacheSpec, ...]
    num_blocks: int
    # If sequences have states: how many of them may run, and how many snapshots fit beside those.
    num_states: int = 0
    num_snapshots: int = 0

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(map(self.size_on, {spec.device for spec in self.specs}))

    def size_on(self, device: str) -> int:
        states = self.num_states + self.num_snapshots
        state_bytes = sum(spec.state_bytes for spec in self.specs if spec.device == device)
        return self.num_blocks * self.block_bytes_on(device) + states * state_bytes

    def block_bytes_on(self, device: str) -> int:
        """Any block can hold any one group."""
        by_group = Counter[int]()
        for spec in self.specs:
            if spec.device == device:
                by_group[spec.group] += spec.block_bytes
        return max(by_group.values(), default=0)

    @property
    def windows(self) -> Windows | None:
        windowed = [spec for spec in self.specs if spec.window]
        if not windowed:
            return None
        size = max(spec.window for spec in windowed)
        return Windows(size, len({spec.group for spec in windowed}))

    @property
    def keeps_whole_context(self) -> bool:
        """Whether a sequence has a block table. Without attention, its blocks name prefixes."""
        return not self.windows or any(spec.block_bytes and not spec.window for spec in self.specs)

    @property
    def num_groups(self) -> int:
        return self.keeps_whole_context + (self.windows.num_groups if self.windows else 0)

    def blocks_for(self, num_tokens: int, longest_run: int = 1) -> int:
        """The most that a sequence of this length must hold. A run is computed in one step."""
        count = blocks_for(num_tokens * self.contexts_per_sequence)
        if not self.windows:
            return count
        span = max(self.windows.span, blocks_for(self.windows.size + longest_run) + 1)
        in_windows = self.windows.num_groups * min(count, span)
        return in_windows + (count if self.keeps_whole_context else 0)

    @property
    def longest_sequence(self) -> int:
        """In tokens."""
        windows = self.windows
        if not windows or self.num_blocks < self.num_groups * windows.span:
            return self.num_blocks // self.num_groups * BLOCK_SIZE // self.contexts_per_sequence
        if not self.keeps_whole_context:
            return sys.maxsize
        return (self.num_blocks - windows.num_groups * windows.span) * BLOCK_SIZE

    @property
    def is_preallocated(self) -> bool:
        """Whether its memory is taken at once, and not as sequences grow."""
        return not any(isinstance(spec, OpaqueSpec) for spec in self.specs)

    @property
    def shareable(self) -> bool:
        return all(spec.shareable for spec in self.specs)

    @property
    def splittable(self) -> bool:
        return all(spec.splittable for spec in self.specs)

    @property
    def rewindable(self) -> bool:
        return all(spec.rewindable for spec in self.specs)

    @property
    def has_encoder(self) -> bool:
        return any(isinstance(spec, CrossAttentionSpec) for spec in self.specs)

    @property
    def contexts_per_sequence(self) -> int:
        """An encoder's prompt and the decoder's output may each be as long as the context."""
        return 2 if self.has_encoder else 1
