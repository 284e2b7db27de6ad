"""The executor for a model in this process."""

import re
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

import torch

from ..images.processed import ProcessedImage
from ..kernels.cpu.threads import adjust_threads
from .cache_memory import CacheMemory
from .cache_spec import CacheConfig
from .heads.head import Head
from .interface import DeviceError, Encoding, ExecutorInfo, LoraSlots, Pending
from .runners.last_states import forward_with_states
from .runners.runner import Runner
from .sampling.sampler import Sampler
from .step import Embedded, StepInput, StepOutput
from .transfer import Download
from .vision.encoder import ImageEncoder
from .vision.slices import Sliced

_DEVICE_ERROR = re.compile(r"\b(CUDA|CUBLAS|cuBLAS|CUDNN|cuDNN|NCCL|HIP)")


class LocalExecutor:
    """On a CPU, `submit` computes the step. On a GPU it only queues the work, where it can."""

    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        memory: CacheMemory,
        info: ExecutorInfo,
        head: Head | None = None,
        images: ImageEncoder | None = None,
    ) -> None:
        self.runner = runner
        self.sampler = sampler
        self.memory = memory
        self.info = info
        self.head = head
        self.images = images
        self._no_tokens = torch.empty(0, dtype=torch.int64, device=runner.loaded.device)
        self._sampled = self._no_tokens  # by the previous step, for the next one's placeholders

    @torch.inference_mode()
    def submit(self, step: StepInput) -> Pending:
        if self._no_tokens.is_cpu:
            adjust_threads()
        previous = self._sampled
        self._sampled = self._no_tokens
        sampled = previous if step.forward.token_ids.min() < 0 else None
        with plain_errors():
            results = self._compute(step, sampled)
            download = Download(results)
            if self.head:  # after the download, so that a GPU does this while the host schedules
                self.head.follow(step, results["token_ids"])
        self._sampled = results["token_ids"]
        return partial(_output, download)

    def _compute(self, step: StepInput, sampled: torch.Tensor | None) -> dict[str, torch.Tensor]:
        """The fields of its StepOutput, on the device."""
        if not len(step.forward.hidden_rows):
            return self.sampler.sample(self.runner.forward(step.forward, sampled), step, sampled)
        logits, states = forward_with_states(self.runner, step.forward, sampled)
        return self.sampler.sample(logits, step, sampled) | {"hidden_states": states}

    def encode(self, image: ProcessedImage, lora: int) -> Encoding:
        assert self.images
        work = Sliced(partial(self.images.encode, image, lora), self.runner.loaded.device)

        @torch.inference_mode()  # a thread has one mode, so it is set outside of the greenlet
        def advance(seconds: float) -> Embedded | None:
            if self._no_tokens.is_cpu:
                adjust_threads()
            with plain_errors():
                return work.advance(seconds)

        return advance

    def lora_slots(self) -> LoraSlots | None:
        return self.runner.loaded.lora_slots

    def can_draft(self, slot: int, position: int) -> bool:
        return self.head is not None and self.head.can_draft(slot, position)

    @torch.inference_mode()
    def draft(self, step: StepInput, is_first: bool) -> StepOutput:
        assert self.head
        with plain_errors():
            logits = self.head.draft(step.forward, is_first)
            return _output(Download(self.sampler.sample(logits, step, None)))

    def free_states(self) -> None:
        self.runner.free_states()

    def next_cache(self, may_grow: bool) -> AbstractContextManager[CacheConfig]:
        return self.memory.next_size(may_grow)

    def resize_cache(self, cache: CacheConfig) -> None:
        if self.head:
            self.head.drop_graphs()
        self.info = replace(self.info, cache=self.memory.resize(cache))
        if self.head:
            self.head.use_cache()

    def failure(self) -> str:
        return ""


def _output(download: Download) -> StepOutput:
    with plain_errors():
        return StepOutput(**download.wait())


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn torch's errors into those of the interface."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            traceback.clear_frames(error.__traceback__)  # frees the step's tensors for the retry
            raise MemoryError(str(error)) from None
        if isinstance(error, torch.AcceleratorError) or _DEVICE_ERROR.search(str(error)):
            raise DeviceError(str(error)).with_traceback(error.__traceback__) from None
        raise
