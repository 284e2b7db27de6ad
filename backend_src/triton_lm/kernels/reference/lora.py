"""The low-rank updates that LoRAs add to a linear layer's result, each to its own tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear


@dataclass
class LowRank:
    """Every LoRA's update to one matrix, stacked with no padding. R is the sum of their ranks.

    LoRAs are numbered from 1, and 0 stands for the base model. Number n has the rows from
    `bounds[n]` up to `bounds[n + 1]`, which are none if it leaves this matrix alone.
    """

    down: Tensor  # [R, inputs] PEFT's lora_A
    up: Tensor  # [R, outputs] the transpose of PEFT's lora_B
    scales: Tensor  # [R] fp32
    owners: Tensor  # [R] the number of each row's LoRA
    bounds: Tensor  # [LoRAs + 2]
    max_rank: int
    output_order: list[int] | None = None  # the checkpoint's outputs, if a fusion has moved them

    def move_to(self, device: torch.device) -> None:
        vars(self).update({n: x.to(device) for n, x in vars(self).items() if torch.is_tensor(x)})


def add_lora(x: Tensor, y: Tensor, updates: LowRank, loras: Tensor) -> None:
    """In place, for x [T, inputs], y [T, outputs] and each token's LoRA [T].

    Every token meets every LoRA, and keeps only its own. So no shape depends on `loras`.
    """
    hidden = linear(x, updates.down.to(x.dtype)) * updates.scales
    own = hidden.where(updates.owners == loras[:, None], 0)
    y.addmm_(own.to(y.dtype), updates.up.to(y.dtype))
