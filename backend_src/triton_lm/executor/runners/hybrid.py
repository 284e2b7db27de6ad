"""The packed runner for models with recurrent layers: hybrids and state-space models.

Attention, MLPs and norms run once for the whole batch. Each mixer runs once for each group of
chunks of the same length, so all sequences that are decoding share one call.
"""

from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...layers.edits import Edits
from ...loading.loaded import LoadedModel
from ..cache_spec import CacheConfig, CacheSpec, RecurrentSpec
from ..step import ForwardInput, Ints
from ..transfer import upload
from .mixers import Group, Mixer, is_mixer
from .packed import PackedRunner

# A scan pads each chunk to as many as 256 tokens, so many short ones would take much memory.
_PREFILLS_AT_ONCE = 8


class HybridRunner(PackedRunner):
    graph_obstacle = "the model has recurrent layers"  # whose groups differ from step to step

    def __init__(self, loaded: LoadedModel, num_blocks: int, num_states: int) -> None:
        super().__init__(loaded, num_blocks)
        # A pool's first slots belong to the state indices, and the rest to the snapshots.
        self._first_snapshot = num_states
        self._mixers = [Mixer(m, num_states) for m in self._model.modules() if is_mixer(m)]

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        states = (RecurrentSpec(str(mixer.device), 0, mixer.state_bytes) for mixer in self._mixers)
        return (*super().cache_specs, *states)

    def allocate(self, cache: CacheConfig) -> None:
        super().allocate(cache)
        self._first_snapshot = cache.num_states
        for mixer in self._mixers:
            mixer.resize(cache.num_states + cache.num_snapshots)

    def forward(self, inputs: ForwardInput, sampled: Tensor | None = None) -> Tensor:
        offsets = np.array([self._first_snapshot, 0])
        self._copy(inputs.state_copies)
        self._copy(inputs.snapshot_loads + offsets)
        self._copy((inputs.snapshot_saves + offsets)[:, [1, 0]])
        groups = _group(inputs, self.loaded.device)
        with Edits() as edits:
            for mixer in self._mixers:
                edits.set(mixer.module, "forward", partial(mixer.run, groups))
            return super().forward(inputs, sampled)

    def _copy(self, slots: Ints) -> None:
        """`slots` is [copies, 2]: source and target."""
        if len(slots):
            sources, targets = upload(np.ascontiguousarray(slots), self.loaded.device).T
            for mixer in self._mixers:
                mixer.copy(sources, targets)


def _group(inputs: ForwardInput, device: torch.device) -> list[Group]:
    members: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    for i, (length, start) in enumerate(zip(inputs.num_tokens, inputs.starts, strict=True)):
        members[int(length), bool(start == 0)].append(i)
    first_rows = inputs.num_tokens.cumsum() - inputs.num_tokens
    groups = []
    for (length, is_first), alike in members.items():
        most = len(alike) if length == 1 and not is_first else _PREFILLS_AT_ONCE
        for chunks in (alike[i : i + most] for i in range(0, len(alike), most)):
            rows = upload(first_rows[chunks, None] + np.arange(length), device)
            loras = upload(inputs.loras[chunks].repeat(length), device)
            states = upload(inputs.slots[chunks], device)
            groups.append(Group(rows, loras, states, is_first))
    return groups
