"""What an executor needs of the packed and the fallback runner."""

from typing import Protocol

from torch import Tensor

from ...model.loaded import LoadedModel
from ..cache_spec import CacheSpec
from ..step import ForwardInput


class Runner(Protocol):
    name: str
    loaded: LoadedModel

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]: ...

    def forward(self, inputs: ForwardInput, sampled: Tensor | None = None) -> Tensor:
        """The logits [rows, vocab], valid until the next call. `sampled` fills placeholders."""

    def free_states(self) -> None:
        """Drop what is kept for sequences outside the paged cache."""
