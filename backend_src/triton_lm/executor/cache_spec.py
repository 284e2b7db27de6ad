"""What each layer of a model remembers between steps, and so what the engine may do with it."""

from dataclasses import dataclass
from typing import ClassVar

from ..kernels.blocks import BLOCK_SIZE


@dataclass(frozen=True)
class CacheSpec:
    device: str
    block_bytes: int  # the memory that one block of tokens takes in this layer
    state_bytes: int = 0  # the memory that each running sequence takes, whatever its length

    shareable: ClassVar[bool] = False  # sequences with the same prefix can use the same blocks
    splittable: ClassVar[bool] = False  # a prompt can be computed over several steps
    rewindable: ClassVar[bool] = False  # computed tokens can be taken back, as wrong drafts are


class PagedSpec(CacheSpec):
    """Keys and values for each token, in blocks that the engine hands out."""

    shareable = splittable = rewindable = True


class RecurrentSpec(CacheSpec):
    """A state of fixed size. A prefix can be reused where a snapshot of that state was kept."""

    shareable = splittable = True


class OpaqueSpec(CacheSpec):
    """A cache that the runner keeps for itself. Its blocks only account for its memory."""


class CrossAttentionSpec(CacheSpec):
    """Keys and values of an encoder's output, computed once with the sequence's first chunk."""

    rewindable = True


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
        specs = (spec for spec in self.specs if spec.device == device)
        return sum(self.num_blocks * spec.block_bytes + states * spec.state_bytes for spec in specs)

    @property
    def longest_sequence(self) -> int:
        """In tokens."""
        return self.num_blocks * BLOCK_SIZE // self.contexts_per_sequence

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
