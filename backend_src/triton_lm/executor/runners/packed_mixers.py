"""Runs transformers' mixers once for a whole packed batch, on kernels that reach the states.

A mixer calls functions of its modeling file for the steps that carry a state. It gets a copy of its
`forward` that sees ours under those names, and that is called as if for one sequence with no cache.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.paged import PackedBatch
from ...kernels.states import TILE, ConvLayer, RecurrentLayer, Scan, StateLayer, empty_slots
from ...kernels.table import Kernels
from ...layers.stages import is_offloaded
from ...loading.self_check import Unsupported
from .mixers import Mixer

_CONVOLUTION = "causal_conv1d_forward"
_DELTA_RULE = "torch_chunk_gated_delta_rule"
_SCAN = "mamba2_scan_forward"


def has_kernels(mixer: Mixer) -> bool:
    """Whether we replace every function that touches its states, and its weights stay in place."""
    called = set(_stock_forward(mixer.module).__code__.co_names)
    kinds = ["conv"] * (_CONVOLUTION in called) + ["recurrent"] * len(called & {_DELTA_RULE, _SCAN})
    if sorted(mixer.state_kinds) != kinds:
        return False
    # An estimate runs wholly on `meta`, where all weights look offloaded.
    return not is_offloaded(mixer.module) or mixer.device.type == "meta"


class StatePool:
    """The states of all packed mixers. On each device, one slot's lie side by side."""

    batch: PackedBatch  # while it is serving

    def __init__(self, num_slots: int, max_drafts: int) -> None:
        self.layers: list[StateLayer] = []
        self.max_drafts = max_drafts  # a change takes effect in `allocate`
        self.memories: list[Tensor] = []  # [slots, bytes] for each device
        self._num_slots = num_slots

    def add(self, layer: StateLayer) -> None:
        layer.allocate(self._num_slots, self.max_drafts)
        self.layers.append(layer)

    def allocate(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self.memories = []
        for device in {layer.device for layer in self.layers}:
            layers = [layer for layer in self.layers if layer.device == device]
            sizes = [layer.slot_bytes(self.max_drafts) for layer in layers]
            memory = empty_slots(num_slots, sum(sizes), device)
            for layer, part in zip(layers, memory.split(sizes, 1), strict=True):
                layer.place(part, self.max_drafts)
            self.memories.append(memory)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """As if all were read before any is written."""
        for memory in self.memories:
            saved = {slot: memory[slot].clone() for slot in set(sources) & set(targets)}
            for source, target in zip(sources, targets, strict=True):
                memory[target] = saved.get(source, memory[source])

    @contextmanager
    def serving(self, batch: PackedBatch) -> Iterator[None]:
        self.batch = batch
        try:
            yield
        finally:
            del self.batch


class PackedMixer:
    """Stands in for one mixer's forward. It learns the mixer's layers from the first call."""

    def __init__(self, module: nn.Module, pool: StatePool, kernels: Kernels) -> None:
        self._module = module
        self._pool = pool
        self._kernels = kernels
        self._convolution: ConvLayer | None = None
        self._recurrence: RecurrentLayer | None = None
        stock = _stock_forward(module)
        ours = {_CONVOLUTION: self._convolve, _DELTA_RULE: self._delta_rule, _SCAN: self._scan}
        self._forward = FunctionType(
            stock.__code__, stock.__globals__ | ours, None, stock.__defaults__, stock.__closure__
        )

    def __call__(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        output: Tensor = self._forward(self._module, hidden_states)
        return output

    def _convolve(
        self,
        conv1d: nn.Conv1d,
        x: Tensor,
        cache: None,
        layer_idx: int,
        activation: str | None = None,
        state_idx: int = 0,
    ) -> Tensor:
        """x and the result are [1, channels, T]."""
        if self._convolution is None:
            if activation not in (None, "silu", "swish"):
                raise Unsupported(f"its convolution ends in {activation}")
            require_multiple("number of convolution channels", conv1d.out_channels, TILE)
            weight = conv1d.weight.squeeze(1)
            self._convolution = ConvLayer(weight, conv1d.bias, activation is not None, x.dtype)
            self._pool.add(self._convolution)
        batch = self._pool.batch.on(x.device)
        return self._kernels.convolve(x[0].T, self._convolution, batch).T[None]

    def _delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Each tensor is [1, T, heads, ...]."""
        if not use_qk_l2norm_in_kernel:
            raise Unsupported("its delta rule does not norm q and k")
        layer = self._recurrence or self._add_recurrence(k[0], v[0], None)
        batch = self._pool.batch.on(v.device)
        return self._kernels.recur(q[0], k[0], v[0], beta[0], g[0], layer, batch)[None], None

    def _scan(self, mixer: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None) -> Tensor:
        """Each tensor is [1, T, ...], with its heads or groups side by side."""
        q = c[0].unflatten(1, (mixer.n_groups, -1))
        k = b[0].unflatten(1, (mixer.n_groups, -1))
        v = x[0].unflatten(1, (mixer.num_heads, -1))
        layer = self._recurrence or self._add_recurrence(k, v, _scan_of(mixer))
        batch = self._pool.batch.on(v.device)
        return self._kernels.recur(q, k, v, dt[0], None, layer, batch).flatten(1)[None]

    def _add_recurrence(self, k: Tensor, v: Tensor, scan: Scan | None) -> RecurrentLayer:
        require_multiple("state's key size", k.shape[2], TILE // 2)
        require_multiple("state's value size", v.shape[2], TILE)
        self._recurrence = RecurrentLayer(k, v, scan)
        self._pool.add(self._recurrence)
        return self._recurrence


def _stock_forward(module: nn.Module) -> Any:
    """Without its decorators, which rename arguments and fetch offloaded weights."""
    return inspect.unwrap(type(module).forward)


def _scan_of(mixer: Any) -> Scan:
    log_decay, bias, skip = (x.detach().float() for x in (mixer.A_log, mixer.dt_bias, mixer.D))
    least, most = map(float, mixer.time_step_limit)
    return Scan(-log_decay.exp(), bias, skip, least, min(most, torch.finfo(torch.float32).max))


def require_multiple(name: str, size: int, factor: int) -> None:
    if size % factor:
        raise Unsupported(f"its {name} is {size}, which {factor} does not divide")
