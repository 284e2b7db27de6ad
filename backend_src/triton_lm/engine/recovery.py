"""After a step fails, finds the request at fault, so that no other has to end."""

from dataclasses import replace
from itertools import groupby

from ..api.errors import RequestError, as_request_error, describe_crash
from ..executor.interface import DeviceError, ExecutorInfo
from ..logs import log
from .batch import Batch
from .request import EngineRequest
from .sampled import NotFinite
from .scheduler import Scheduler
from .sequence import Sequence

_CALM_STEPS = 64  # without running out of memory, before a lowered budget is doubled


class Recovery:
    """Too large a step is retried with half the tokens; any other failure, request by request."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._full_budget = scheduler.budget
        self._calm_steps = 0
        # The sequences of a failed step. Until each has had logits, every request runs apart.
        self._suspects: set[Sequence] = set()

    def split(self, batch: Batch) -> list[Batch]:
        """Return the batch whole or, after a failure, as one batch for each request."""
        self._suspects = {sequence for sequence in self._suspects if not sequence.ended}
        if not batch.chunks:
            return []
        if not self._suspects:
            return [batch]
        runs = groupby(batch.chunks.items(), key=lambda item: item[0].request)
        first, *rest = (dict(run) for _, run in runs)
        return [
            replace(batch, chunks=first),  # it makes all the copies
            *(Batch(chunks, indexed_blocks=batch.indexed_blocks) for chunks in rest),
        ]

    def note_success(self, batch: Batch) -> None:
        if self._suspects:
            self._suspects -= {sequence for sequence, c in batch.chunks.items() if c.num_logits}
        self._calm_steps += 1
        scheduler = self._scheduler
        may_grow = scheduler.budget < self._full_budget and self._calm_steps >= _CALM_STEPS
        # Only between prefills, since another failure would restart them.
        if may_grow and all(chunk.num_logits for chunk in batch.chunks.values()):
            scheduler.budget = min(self._full_budget, 2 * scheduler.budget)
            self._calm_steps = 0

    def recover(self, error: BaseException, batches: list[Batch]) -> EngineRequest | None:
        """Take back a failed step and those after it. Returns the request at fault, if known."""
        _raise_if_fatal(error)
        scheduler = self._scheduler
        scheduler.undo(batches)
        failed = batches[0]
        request, *others = {sequence.request for sequence in failed.chunks}
        if isinstance(error, MemoryError):
            self._calm_steps = 0
            can_split = scheduler.cache.splits_prompts and any(
                chunk.end > sequence.end_of_run(chunk.start)
                for sequence, chunk in failed.chunks.items()
            )
            if len(failed.chunks) == 1 and not can_split:
                scheduler.budget = self._full_budget
                return request
            scheduler.budget = max(1, min(scheduler.budget, failed.num_tokens) // 2)
            log.warning("out of memory; retrying with %d tokens a step", scheduler.budget)
        elif others:
            log.warning("a step failed, so its requests will run apart: %s", describe_crash(error))
            self._suspects.update(failed.chunks)
        else:
            return request
        return None


def request_error(error: BaseException, request: EngineRequest, info: ExecutorInfo) -> RequestError:
    """What the request that caused `error` is told. An error that ends the engine is raised."""
    _raise_if_fatal(error)
    if isinstance(error, MemoryError):
        problem = "this request ran out of memory on its own; shorten it"
        return RequestError(request.prompt_field, problem, "INTERNAL")
    if isinstance(error, NotFinite):
        what = "results" if request.pooled else "logits"
        problem = f"the model's {what} are not finite in {info.precision}; try a wider precision"
        if not request.has_prompt_ids:
            return RequestError(request.prompt_field, f"{problem}, or smaller values")
        return RequestError("", problem, "INTERNAL")
    return as_request_error(error)


def _raise_if_fatal(error: BaseException) -> None:
    # A panic in Rust, as in llguidance or tokenizers, has no class that can be imported.
    survivable = isinstance(error, Exception) or type(error).__name__ == "PanicException"
    if isinstance(error, DeviceError) or not survivable:
        raise error
