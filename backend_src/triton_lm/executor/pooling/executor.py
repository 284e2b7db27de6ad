"""The executor for a model that pools. It has no cache, no drafts and no images."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NoReturn

import numpy as np
import torch

from ...kernels.cpu.threads import adjust_threads
from ...loading.loaded import LoadedModel
from ..cache_spec import CacheConfig
from ..interface import ExecutorInfo, Pending
from ..local import plain_errors
from ..step import StepInput, StepOutput, ints
from ..transfer import Download
from .runners import OneByOne, Packed
from .texts import Texts


class PoolingExecutor:
    def __init__(self, loaded: LoadedModel, runner: Packed | OneByOne, info: ExecutorInfo) -> None:
        self.loaded = loaded
        self.runner = runner
        self.info = info

    @torch.inference_mode()
    def submit(self, step: StepInput) -> Pending:
        if self.loaded.device.type == "cpu":
            adjust_threads()
        with plain_errors():
            vectors = self.runner.run(Texts(step.forward, step.pooled or ())).vectors
            return partial(_output, Download({"pooled": vectors}))

    def next_cache(self, may_grow: bool) -> AbstractContextManager[CacheConfig]:
        return nullcontext(self.info.cache)

    def can_draft(self, slot: int, position: int) -> bool:
        return False

    def free_states(self) -> None:
        """Nothing outlasts a step."""

    def failure(self) -> str:
        return ""

    def _only_for_generators(self, *arguments: object, **named: object) -> NoReturn:
        raise TypeError("a model that pools has no images, drafts, LoRAs or cache")

    encode = draft = lora_slots = resize_cache = _only_for_generators


def _output(download: Download) -> StepOutput:
    no_rows = np.zeros(0, np.float32)
    with plain_errors():
        return StepOutput(ints(()), no_rows, no_rows, **download.wait())
