"""Runs transformers' own recurrent mixers, such as Mamba's, on states that we keep in pools."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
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
    """It reaches its states through `cache`. All but MiniMax's have a short convolution."""
    has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
    takes_cache = "cache" in inspect.signature(type(module).forward).parameters
    return takes_cache and (has_convolution or _is_lightning(module))


def _is_lightning(module: nn.Module) -> bool:
    """MiniMax's mixer. It is called as attention is, and returns its state beside its output."""
    return "get_linear_cache" in inspect.unwrap(type(module).forward).__code__.co_names


def _call_lightning(forward: Callable[..., Any], x: Tensor, cache: Any) -> Any:
    return forward(x, position_embeddings=None, attention_mask=None, cache=cache)[:1]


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

    get_linear_cache = get_recurrent_state

    def set_linear_cache(self, layer_idx: int, new: Tensor) -> None:
        self.update_recurrent_state(new, layer_idx)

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
        self._forward: Callable[..., Tensor | tuple[Tensor, ...]] = module.forward
        if _is_lightning(module):
            self._forward = partial(_call_lightning, module.forward)
        # Qwen4's n-gram embedding is a mixer that also takes the token ids, as its second argument.
        self._num_inputs = 1 + ("input_ids" in inspect.signature(type(module).forward).parameters)
        self._pools: dict[Key, Tensor] = {}
        self._scan_forgets = False
        self.wants_whole_prompts = False  # since a later chunk takes a call for each token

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

    def run(
        self, groups: list[Group], hidden_states: Tensor, *others: Any, **_: Any
    ) -> Tensor | tuple[Tensor | None, ...]:
        """Stands in for the mixer's forward on a packed batch [1, T, hidden]."""
        inputs = (hidden_states, *others)[: self._num_inputs]
        if not self._pools:
            with using_loras(None):
                self._learn(*(x[:, :1].repeat_interleave(2, 1) for x in inputs))
        outputs: list[Tensor] = []
        for group in _token_by_token(groups) if self.wants_whole_prompts else groups:
            rows = group.rows.to(hidden_states.device)
            result = self._run_group(group, [x[0, rows.to(x.device)] for x in inputs])
            parts = _as_tuple(result)
            leading = hidden_states.shape[:2]
            outputs = outputs or [hidden_states.new_empty(leading + x.shape[2:]) for x in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[0, rows] = part.to(output)
        if isinstance(result, Tensor):
            return outputs[0]
        return (*outputs, None) if _is_lightning(self.module) else tuple(outputs)

    def _run_group(self, group: Group, inputs: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
        """Each input and each result is [N, n, ...]."""
        slots = group.slots.to(self.device)
        if group.is_first:
            cache = _Cache({})
        else:
            states = {key: pool.index_select(0, slots) for key, pool in self._pools.items()}
            cache = _Cache(states, group.rows.shape[1] if self._scan_forgets else 0)
        with using_loras(group.loras):
            result = self._forward(*inputs, cache=cache)
        for key, pool in self._pools.items():
            pool.index_copy_(0, slots, cache.states[key].to(pool.dtype))
        return result

    def _learn(self, *inputs: Tensor) -> None:
        """Find the states' shapes, and whether a scan of several tokens starts from the state.

        Mamba's and Jamba's scans start from zero, so their later chunks must go token by token.
        Zamba's cannot even do that within a call, so it takes a call for each token.
        """
        first = _Cache({})
        self._forward(*inputs, cache=first)
        self._pools = self._pools_like(first.states, self._num_slots)

        def outputs_from(value: float, stepwise_tokens: int) -> tuple[Tensor, ...]:
            states = {
                key: torch.full_like(state, value * (key[0] == "recurrent"))
                for key, state in first.states.items()
            }
            return _as_tuple(self._forward(*inputs, cache=_Cache(states, stepwise_tokens)))

        def forgets(stepwise_tokens: int) -> bool:
            outputs = (outputs_from(value, stepwise_tokens) for value in (0, 1))
            return "recurrent" in self.state_kinds and all(map(torch.equal, *outputs))

        self._scan_forgets = forgets(0)
        self.wants_whole_prompts = self._scan_forgets and forgets(inputs[0].shape[1])

    @staticmethod
    def _pools_like(states: dict[Key, Tensor], num_slots: int) -> dict[Key, Tensor]:
        return {key: x.new_empty((num_slots, *x.shape[1:])) for key, x in states.items()}


def _as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else result


def _token_by_token(groups: list[Group]) -> Iterator[Group]:
    """Splits every chunk that does not start its sequence."""
    for group in groups:
        if group.is_first:
            yield group
            continue
        loras = group.loras.view_as(group.rows)[:, 0]
        yield from (group._replace(rows=rows, loras=loras) for rows in group.rows.split(1, 1))
