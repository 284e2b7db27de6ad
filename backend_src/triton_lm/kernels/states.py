"""What the mixers' kernels read: a layer's weights, and its part of the pool of states.

A draft may turn out wrong, so it must not destroy what came before it. What a token leaves behind
for that purpose goes to a *ring*, in the row `position % rows`.
"""

from abc import ABC, abstractmethod
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

TILE = 16  # a recurrent state is stored in tiles of this many values, each computed on its own
L2_EPSILON = 1e-6  # of the delta rule's norm of q and k
NO_SLOT = -1  # a graph's fillers have no state, and their outputs are zero
_ALIGNMENT = 64  # in bytes


class StateChunk(NamedTuple):
    """A row of `Layout.state_chunks`: one sequence's tokens, and where its states are."""

    first: int  # among the batch's tokens
    num_tokens: int
    start: int  # its position. At 0, whatever the slot holds is ignored
    slot: int
    num_drafts: int  # none, or all of its tokens but the first
    num_accepted: int  # of the drafts of its last chunk, which stand right before `start`


class StateLayer(ABC):
    """Its states are attributes [slots, ...], and views of one piece of memory."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of the states

    @abstractmethod
    def shapes(self, max_drafts: int) -> dict[str, tuple[int, ...]]:
        """Of one slot's states, by the attribute's name."""

    def slot_bytes(self, max_drafts: int) -> int:
        return sum(map(self._room_for, self.shapes(max_drafts).values()))

    def allocate(self, num_slots: int, max_drafts: int) -> None:
        """Give it memory of its own."""
        self.place(empty_slots(num_slots, self.slot_bytes(max_drafts), self.device), max_drafts)

    def place(self, memory: Tensor, max_drafts: int) -> None:
        """Keep the states in uint8 [slots, slot_bytes], whose rows may lie any distance apart."""
        shapes = self.shapes(max_drafts)
        parts = memory.split([*map(self._room_for, shapes.values())], 1)
        for (name, shape), part in zip(shapes.items(), parts, strict=True):
            setattr(self, name, part.view(self.dtype)[:, : prod(shape)].unflatten(1, shape))

    def _room_for(self, shape: tuple[int, ...]) -> int:
        return -(-max(1, prod(shape) * self.dtype.itemsize) // _ALIGNMENT) * _ALIGNMENT


class ConvLayer(StateLayer):
    """A causal convolution of each channel over its last few inputs."""

    inputs: Tensor  # [slots, rows, channels] a ring

    def __init__(self, weight: Tensor, bias: Tensor | None, silu: bool, dtype: torch.dtype) -> None:
        """`weight` is [channels, width], with the newest input's last."""
        super().__init__(weight.device, dtype)
        self.channels, self.width = weight.shape
        self.weight = weight.detach().float().T.contiguous()
        self.bias = None if bias is None else bias.detach().float()
        self.silu = silu

    def shapes(self, max_drafts: int) -> dict[str, tuple[int, ...]]:
        return {"inputs": (self.width - 1 + max_drafts, self.channels)}


class Scan(NamedTuple):
    """The constants of Mamba 2's selective scan. The tensors are fp32 [heads]."""

    decay: Tensor  # its A, which is negative
    bias: Tensor  # of the time step
    skip: Tensor  # its D
    least_step: float
    most_step: float


class RecurrentLayer(StateLayer):
    """Each token turns a head's state [key_size, value_size] into decay * state + key x update.

    The layer follows Mamba 2 if it has a `scan`, and otherwise the gated delta rule.

    The stored state stops before a sequence's drafts. Their three terms go to the rings, and the
    next chunk begins by applying those that were accepted.
    """

    states: Tensor  # [slots, heads, value_size / TILE, key_size, TILE]
    decays: Tensor  # [slots, rows, heads]
    keys: Tensor  # [slots, rows, key_heads, key_size]
    updates: Tensor  # [slots, max_drafts, heads, value_size]

    def __init__(self, k: Tensor, v: Tensor, scan: Scan | None = None) -> None:
        """Takes its shapes and device from one call's [tokens, heads, size] tensors."""
        super().__init__(v.device, torch.float32)
        _, self.key_heads, self.key_size = k.shape
        _, self.heads, self.value_size = v.shape
        self.scan = scan

    def shapes(self, max_drafts: int) -> dict[str, tuple[int, ...]]:
        # Tiles share decays and keys, so one may write the new while another still reads the old.
        rows = 2 * max_drafts + 1
        return {
            "states": (self.heads, self.value_size // TILE, self.key_size, TILE),
            "decays": (rows, self.heads),
            "keys": (rows, self.key_heads, self.key_size),
            "updates": (max_drafts, self.heads, self.value_size),
        }

    def empty_output(self, v: Tensor) -> Tensor:
        """Mamba 2's is not yet normed, and may be too large for fp16."""
        return v.new_empty(v.shape, dtype=torch.float32 if self.scan else v.dtype)


class Gating(NamedTuple):
    """How the RMSNorm at the end of a mixer is gated."""

    group_size: int  # each run of this many numbers is normed on its own
    epsilon: float
    is_before_norm: bool
    is_silu: bool  # or else a sigmoid


def empty_slots(num_slots: int, slot_bytes: int, device: torch.device) -> Tensor:
    """The memory is not filled, so the OS backs only slots in use. It may hold NaN."""
    return torch.empty(num_slots, slot_bytes, dtype=torch.uint8, device=device)
