"""What an executor needs of a runner."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from torch import Tensor

from ...loading.loaded import LoadedModel
from ..cache_spec import CacheConfig, CacheSpec
from ..step import ForwardInput

State = TypeVar("State")


class Runner(Protocol):
    name: str
    loaded: LoadedModel

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]: ...

    def allocate(self, cache: CacheConfig) -> None:
        """Replace the cache by an empty one of this size. The first has room for the self-check."""

    def forward(self, inputs: ForwardInput, sampled: Tensor | None = None) -> Tensor:
        """The logits [rows, vocab], valid until the next call. `sampled` fills placeholders."""

    def free_states(self) -> None:
        """Drop what is kept for sequences outside the paged cache."""


def copy_and_free(
    states: dict[int, State], inputs: ForwardInput, copy: Callable[[State], State]
) -> None:
    """Apply a step's `state_copies` and `freed_states` to states that are kept by their index."""
    sources = {target: states[source] for source, target in inputs.state_copies.tolist()}
    for index in inputs.freed_states.tolist():
        states.pop(index, None)
    states |= {target: copy(state) for target, state in sources.items()}
