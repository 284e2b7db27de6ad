"""All that the engine knows about the thing that runs its steps."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..api.loras import ReadLora
from ..images.processed import ProcessedImage
from ..logs import log
from .cache_spec import CacheConfig
from .step import Embedded, StepInput, StepOutput

IMAGE_CACHE_BYTES = 1 << 30  # of host memory, for the vectors of the images that were used last

Pending = Callable[[], StepOutput]  # waits for a step that has been submitted
# Works for about so many seconds. Gives None until the image is done. Dropping it stops the work.
Encoding = Callable[[float], Embedded | None]


class DeviceError(Exception):
    """The device has failed, and no later step can be trusted."""


class VectorSupport(NamedTuple):
    """Whether a model gives its hidden states, and takes a prompt as vectors."""

    no_hidden_states: str  # these two say why not, or are ""
    no_embeddings: str
    hidden_size: int = 0
    embedding_size: int = 0
    largest_value: float = 0  # that its activations can hold


NO_VECTORS = VectorSupport("it does not generate", "it does not generate")


@dataclass(frozen=True)
class ExecutorInfo:
    """What was found and decided at load. Only the cache changes later."""

    precision: str
    vocab_size: int
    model_context: int  # the most tokens in a sequence, if the cache holds that many
    generation_config: dict[str, Any]
    cache: CacheConfig
    token_budget: int  # the most tokens in a step
    cheap_tokens: int  # a step with up to this many takes hardly longer than a step with one
    asynchronous: bool  # whether `submit` returns while the step is still running
    fallbacks: list[str]  # one sentence for each fast path that failed its check
    has_head: bool = False  # whether it can `draft`
    no_images: str = "this model reads only text"  # why it cannot `encode`, or ""
    vectors: VectorSupport = NO_VECTORS
    pooled_size: int = 0  # how many numbers a model that pools gives for each text

    @property
    def context(self) -> int:
        """The most tokens in a sequence."""
        return min(self.model_context, self.cache.longest_sequence)

    def warn_of_short_context(self) -> None:
        if self.context < self.model_context:
            sizes = self.context, self.model_context
            log.warning("the KV cache limits the context to %d of %d tokens", *sizes)


class LoraSlots(Protocol):
    """The room for the LoRAs of lora_folder."""

    numbers: range  # by which a chunk chooses each slot

    def read(self, name: str) -> Future[ReadLora]:
        """On another thread. It fails with a RequestError."""

    def write(self, number: int, read: ReadLora) -> Iterator[None]:
        """A layer at a time. Steps that do not use this slot may run meanwhile."""


class Executor(Protocol):
    info: ExecutorInfo

    def submit(self, step: StepInput) -> Pending:
        """Start a step. Steps run in the order in which they are submitted.

        A failure is raised here or by the wait: MemoryError if the step was too large,
        DeviceError if the executor is broken for good, and anything else for this step alone.
        """

    def encode(self, image: ProcessedImage, lora: int) -> Encoding:
        """For an image's span. Steps may run between its calls, which fail as a step does."""

    def lora_slots(self) -> LoraSlots | None:
        """None if it was loaded without lora_folder."""

    def can_draft(self, slot: int, position: int) -> bool:
        """Whether the latest step left the hidden state that drafts after this position need."""

    def draft(self, step: StepInput, is_first: bool) -> StepOutput:
        """The head's guess at the output of a step with one token of each sequence.

        No step may be running. Unless it `is_first`, it goes on from the previous call's tokens.
        """

    def free_states(self) -> None:
        """No sequence runs any more, so free all their states, after any step that is running."""

    def next_cache(self, may_grow: bool) -> AbstractContextManager[CacheConfig]:
        """Yields `info.cache`, or another size if other models on the GPU have come or gone."""

    def resize_cache(self, cache: CacheConfig) -> None:
        """Call it inside `next_cache`, while no step runs. All that was cached is lost."""

    def failure(self) -> str:
        """Why no step can run any more, or "". Any thread may ask, even while a step hangs."""
