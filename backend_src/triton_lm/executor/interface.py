"""All that the engine knows about the thing that runs its steps."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from .cache_spec import CacheConfig
from .step import StepInput, StepOutput


class DeviceError(Exception):
    """The device has failed, and no later step can be trusted."""


@dataclass(frozen=True)
class ExecutorInfo:
    """What was found and decided at load."""

    precision: str
    vocab_size: int
    context: int  # the most tokens in a sequence
    generation_config: dict[str, Any]
    cache: CacheConfig
    token_budget: int  # the most tokens in a step
    cheap_tokens: int  # a step with up to this many takes hardly longer than a step with one
    asynchronous: bool  # whether `submit` returns while the step is still running
    fallbacks: list[str]  # one sentence for each fast path that failed its check


class Executor(Protocol):
    info: ExecutorInfo

    def submit(self, step: StepInput) -> Future[StepOutput]:
        """Start a step. Steps run in the order in which they are submitted.

        A failure is raised here or by the future: MemoryError if the step was too large,
        DeviceError if the executor is broken for good, and anything else for this step alone.
        """

    def free_states(self) -> None:
        """No sequence runs any more, so free all their states, after any step that is running."""

    def failure(self) -> str:
        """Why no step can run any more, or "". Any thread may ask, even while a step hangs."""
