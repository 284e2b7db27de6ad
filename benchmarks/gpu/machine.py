"""The machine that is checked, and the folders of one run."""

import gc
import logging
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
import triton

from triton_lm.devices.machine import give_back_memory

from ..common import bandwidth
from .checkpoints import save_random
from .reference import DEVICE

ROOT = Path(__file__).parents[2]


class Machine(NamedTuple):
    card: str
    gpus: int
    memory: int  # of the first GPU, in bytes
    has_bf16: bool
    summary: str


class Workspace(NamedTuple):
    scratch: Path
    log: Path  # the servers and the bare engines append to it
    tiny: bool

    @property
    def small_shape(self) -> str:
        """For checks: it loads in seconds, yet its default cache would fill any card."""
        return "llama-tiny" if self.tiny else "llama-1b"

    def checkpoint(self, shape: str) -> Path:
        folder = self.scratch / shape
        save_random(shape, folder)
        give_back_memory()
        return folder

    def prepare_process(self) -> None:
        """Each part calls it, since any part may be the first in its process."""
        _prepare_process(self.log)


@cache
def _prepare_process(log: Path) -> None:
    transformers.logging.disable_progress_bar()
    logger = logging.getLogger("triton_lm")
    logger.setLevel(logging.DEBUG)  # shows why a fast path was lost
    logger.addHandler(logging.FileHandler(log, encoding="utf-8"))
    # As a served model does. Or the collector's walks through the imported modules would
    # slow only the bare engine, and flatter Triton.
    gc.freeze()


@cache
def bytes_a_second() -> float:
    return bandwidth(DEVICE)


def describe() -> Machine:
    gpus = torch.cuda.device_count()
    card = torch.cuda.get_device_name() if gpus else "CPU"
    memory = torch.cuda.get_device_properties(0).total_memory if gpus else 0
    has_bf16 = not gpus or torch.cuda.is_bf16_supported(including_emulation=False)
    versions = f"torch {torch.__version__}, triton {triton.__version__}"
    summary = f"{card}: {bytes_a_second() / 1e9:.0f} GB/s measured, {versions}"
    give_back_memory()
    return Machine(card, gpus, memory, has_bf16, summary)
