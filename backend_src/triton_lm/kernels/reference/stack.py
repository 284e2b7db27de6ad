"""What a kernel offers if it chooses a mixture's experts on the device, or computes in FP8."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .matrix import Matrix


class Routes(NamedTuple):
    """A step's choices, sorted into tiles that each have one expert."""

    choices: Tensor  # [tokens * k]. The index after the last expert stands for another rank's
    experts: Tensor  # [tiles]. A tile that is not needed has no valid index
    members: Tensor  # [tiles, room]: places in `choices`, padded with the one after the last


class Stack(nn.Module):
    """The same matrix of every expert. No method reads a value on the host."""

    def route(self, choices: Tensor) -> Routes:
        """choices is [tokens, k]. The result serves every stack of as many experts."""
        raise NotImplementedError

    def forward(self, x: Tensor, bias: Tensor | None, routes: Routes) -> Tensor:
        """[choices, outputs], with any values for another rank's experts.

        x has a row for each token, or for each choice. The bias is [experts, outputs].
        """
        raise NotImplementedError

    def mix(self, x: Tensor, weights: Tensor, routes: Routes) -> Tensor:
        """[tokens, size]: the sum of each token's rows of x, by these [tokens, k] weights."""
        raise NotImplementedError

    def unpack(self) -> list[Matrix]:
        raise NotImplementedError


def no_stack(matrices: list[Matrix], dtype: torch.dtype) -> Stack | None:
    """None if no kernel covers these. Plain torch has to choose on the host."""
    return None


def no_fp8(model: nn.Module, is_on: bool) -> bool:
    """Switches FP8 arithmetic in large steps on or off. Returns whether any product has it."""
    return False
