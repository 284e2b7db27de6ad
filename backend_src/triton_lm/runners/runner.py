"""What the engine needs of the packed and fallback runners."""

from typing import Protocol

import torch
from torch import Tensor

from ..scheduling.sequence import Batch, Sequence
from ..transfer import Upload
from .loading import Loaded


class Runner(Protocol):
    name: str
    loaded: Loaded
    fallbacks: list[str]  # one sentence for each fast path that failed its check at load

    @property
    def page_bytes(self) -> dict[torch.device, int]: ...

    def forward(self, batch: Batch[Sequence], upload: Upload) -> Tensor: ...
