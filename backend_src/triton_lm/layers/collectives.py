"""The modules that join the ranks' partial results, through torch.distributed's default group."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

# What this process has started, by kind. A CUDA graph's replays are not counted.
collectives = Counter[str]()


# As operators of our own, these two are calls that a tape can replay.
@torch.library.custom_op("triton_lm::all_reduce", mutates_args=("x",))
def _all_reduce(x: Tensor) -> None:
    collectives["all-reduce"] += 1
    dist.all_reduce(x)


@torch.library.custom_op("triton_lm::all_gather", mutates_args=())
def _all_gather(x: Tensor) -> Tensor:
    collectives["all-gather"] += 1
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts, -1)


def smallest(value: int, device: torch.device) -> int:
    """The least of the values that the ranks give."""
    values = torch.tensor([value], device=device)
    dist.all_reduce(values, dist.ReduceOp.MIN)
    return int(values)


@contextmanager
def rank_0_first() -> Iterator[None]:
    """The other ranks enter once rank 0 has left. It makes room on their GPUs."""
    # A collective serves as the barrier, since torch's own would have to guess this rank's GPU.
    device = torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")
    if dist.get_rank():
        smallest(0, device)
    yield
    if not dist.get_rank():
        smallest(0, device)


class Joined(nn.Module):
    """Stands where a whole module stood, and holds this rank's part of it."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part: Any = part

    @property
    def weight(self) -> Any:
        """For model code that asks a layer for its dtype."""
        return self.part.weight


class Gathered(Joined):
    """Each rank computes some of the outputs."""

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _all_gather(self.part(x).contiguous())
        return y


class Summed(Joined):
    """Each rank multiplies some of the inputs: these `columns` of what it is given."""

    def __init__(self, part: nn.Module, columns: slice) -> None:
        super().__init__(part)
        self._columns = columns

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.part(x[..., self._columns]).contiguous()
        _all_reduce(y)
        return y


class SummedExperts(Joined):
    """Each rank has `count` experts, from `first` on."""

    def __init__(self, part: nn.Module, first: int, count: int) -> None:
        super().__init__(part)
        self._first = first
        self._count = count

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """As in transformers, the index after the last expert stands for one of another rank."""
        index = top_k_index - self._first
        is_elsewhere = (index < 0) | (index >= self._count)
        index = index.masked_fill(is_elsewhere, self._count)
        y: Tensor = self.part(hidden_states, index, top_k_weights.masked_fill(is_elsewhere, 0))
        y = y.contiguous()
        _all_reduce(y)
        return y
