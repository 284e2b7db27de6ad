"""What an executor needs of a runner, and what a runner can say that it is able to do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...kernels.paged import PackedBatch
from ...loading.loaded import LoadedModel
from ..cache_spec import CacheConfig, CacheSpec
from ..step import ForwardInput
from .graphs import Graphs
from .paged_cache import PagedCache


class Runner(ABC):
    name: str
    cache: PagedCache | None = None  # if its attention goes through the kernel table
    never_waits = False  # whether a forward only queues work, and copies nothing to the host
    graph_obstacle = "the model has no paged cache"  # why no graph can hold `call_model`, or ""

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded
        self._model = loaded.model
        self.graphs: dict[str, Graphs] = {}  # "decode", then "mixed": the first that fits is used
        self._states: dict[int, Any] = {}  # by slot: what a sequence keeps outside the cache

    @property
    @abstractmethod
    def cache_specs(self) -> tuple[CacheSpec, ...]: ...

    @abstractmethod
    def forward(self, inputs: ForwardInput, sampled: Tensor | None = None) -> Tensor:
        """The logits [rows, vocab], valid until the next call. `sampled` fills placeholders."""

    def call_model(self, batch: PackedBatch) -> Tensor:
        """The part of `forward` that runs on the device, for a runner with a paged cache."""
        raise NotImplementedError

    def expect_drafts(self, max_drafts: int) -> None:  # noqa: B027
        """No chunk will have more. It may change `cache_specs`, so `allocate` must follow."""

    def allocate(self, cache: CacheConfig) -> None:
        """Replace the cache by an empty one of this size. The first has room for the self-check."""
        self.free_states()

    def free_states(self) -> None:
        self._states.clear()

    def _copy_and_free(self, inputs: ForwardInput, copy: Callable[[Any], Any]) -> None:
        """Apply a step's `state_copies` and `freed_states`."""
        sources = {target: self._states[source] for source, target in inputs.state_copies.tolist()}
        for slot in inputs.freed_states.tolist():
            self._states.pop(slot, None)
        self._states |= {target: copy(state) for target, state in sources.items()}
