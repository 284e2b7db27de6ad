"""What each layer of a model remembers between steps, and so what the engine may do with it."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class CacheSpec:
    device: str
    block_bytes: int  # the memory that one block of tokens takes in this layer

    shareable: ClassVar[bool] = False  # sequences with the same prefix can use the same blocks
    splittable: ClassVar[bool] = False  # a prompt can be computed over several steps
    rewindable: ClassVar[bool] = False  # computed tokens can be taken back, as wrong drafts are


class PagedSpec(CacheSpec):
    """Keys and values for each token, in blocks that the engine hands out."""

    shareable = splittable = rewindable = True


class RecurrentSpec(CacheSpec):
    """State that cannot be shared or taken back. Its blocks only account for its memory."""


class CrossAttentionSpec(CacheSpec):
    """Keys and values of an encoder's output, computed once with the sequence's first chunk."""

    rewindable = True


@dataclass(frozen=True)
class CacheConfig:
    """The cache of a whole model. It can do only what every layer can."""

    specs: tuple[CacheSpec, ...]
    num_blocks: int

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
