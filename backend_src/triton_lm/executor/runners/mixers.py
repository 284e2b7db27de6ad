"""Runs transformers' own recurrent mixers, such as Mamba's, on states that we keep in pools."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...layers.lora import using_loras

Key = tuple[str, int]  # "conv" or "recurrent", and which of the mixer's states of that kind


class Group(NamedTuple):
    """N sequences that a mixer can take as one batch, since each has a chunk of n tokens."""

    rows: Tensor  # [N, n] their tokens among the packed ones
    loras: Tensor  # [N * n]
    slots: Tensor  # [N]
    is_first: bool  # whether these chunks start their sequences


def is_mixer(module: nn.Module) -> bool:
    """Every known mixer has a short convolution, and reaches its states through `cache`."""
    has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
    return has_convolution and "cache" in inspect.signature(type(module).forward).parameters


@dataclass
class _Cache:
    """What a mixer needs of transformers' Cache, for one call. Each state is [N, ...]."""

    states: dict[Key, Tensor]
    stepwise_tokens: int = 0

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("conv", state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("recurrent", state_idx))

    def update_conv_state(
        self, new: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """Returns the convolution's earlier inputs, and behind them the new [N, channels, n]."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        if earlier is None:
            whole = pad(new, (max(0, conv_kernel_size - new.shape[-1]), 0))
        else:
            whole = torch.cat([earlier, new], -1)
        self.states["conv", state_idx] = whole[..., -conv_kernel_size:]
        return whole

    def update_recurrent_state(
        self, new: Tensor | list[Tensor], layer_idx: int, state_idx: int = 0
    ) -> Tensor:
        self.states["recurrent", state_idx] = last = new if isinstance(new, Tensor) else new[-1]
        return last

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        """The mixer takes this many last tokens through its recurrence one by one."""
        return self.stepwise_tokens

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        pass


class Mixer:
    """One mixer, with a pool [slots, ...] for each of its states. The first call shapes them."""

    def __init__(self, module: nn.Module, num_slots: int) -> None:
        self.module = module
        self._num_slots = num_slots
        self._forward: Callable[..., Tensor] = module.forward
        # Qwen4's n-gram embedding is a mixer that also takes the token ids, as its second argument.
        self._num_inputs = 1 + ("input_ids" in inspect.signature(type(module).forward).parameters)
        self._pools: dict[Key, Tensor] = {}
        self._scan_forgets = False

    @property
    def device(self) -> torch.device:
        return next(iter(self._pools.values())).device

    @property
    def state_bytes(self) -> int:
        return sum(pool[0].nbytes for pool in self._pools.values())

    @property
    def state_kinds(self) -> list[str]:
        return [kind for kind, _ in self._pools]

    def resize(self, num_slots: int) -> None:
        """The memory is not filled, so the OS backs only slots in use."""
        self._num_slots = num_slots
        self._pools = self._pools_like(self._pools, num_slots)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for pool in self._pools.values():
            pool[targets.to(pool.device)] = pool[sources.to(pool.device)]

    def run(self, groups: list[Group], hidden_states: Tensor, *others: Any, **_: Any) -> Tensor:
        """Stands in for the mixer's forward on a packed batch [1, T, hidden]."""
        inputs = (hidden_states, *others)[: self._num_inputs]
        if not self._pools:
            with using_loras(None):
                self._learn(*(x[:, :1].repeat_interleave(2, 1) for x in inputs))
        output = torch.empty_like(hidden_states)
        for rows, loras, indices, is_first in groups:
            rows = rows.to(hidden_states.device)
            indices = indices.to(self.device)
            if is_first:
                cache = _Cache({})
            else:
                states = {key: pool.index_select(0, indices) for key, pool in self._pools.items()}
                cache = _Cache(states, rows.shape[1] if self._scan_forgets else 0)
            with using_loras(loras):
                chunks = (x[0, rows.to(x.device)] for x in inputs)
                output[0, rows] = self._forward(*chunks, cache=cache).to(output)
            for key, pool in self._pools.items():
                pool.index_copy_(0, indices, cache.states[key].to(pool.dtype))
        return output

    def _learn(self, *inputs: Tensor) -> None:
        """Find the states' shapes, and whether a scan of several tokens starts from the state.

        Mamba's and Jamba's scans start from zero, so their later chunks must go token by token.
        """
        first = _Cache({})
        self._forward(*inputs, cache=first)
        self._pools = self._pools_like(first.states, self._num_slots)

        def recurrent_states_after(value: float) -> list[Tensor]:
            states = {
                key: torch.full_like(state, value * (key[0] == "recurrent"))
                for key, state in first.states.items()
            }
            self._forward(*inputs, cache=_Cache(states))
            return [state for key, state in states.items() if key[0] == "recurrent"]

        self._scan_forgets = any(
            map(torch.equal, recurrent_states_after(0), recurrent_states_after(1))
        )

    @staticmethod
    def _pools_like(states: dict[Key, Tensor], num_slots: int) -> dict[Key, Tensor]:
        return {key: x.new_empty((num_slots, *x.shape[1:])) for key, x in states.items()}
