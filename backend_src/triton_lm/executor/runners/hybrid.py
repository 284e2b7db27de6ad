"""The packed runner for models with recurrent layers: hybrids and state-space models.

Attention, MLPs and norms run once for the whole batch, and so do the mixers that our kernels cover
(packed_mixers.py). Any other runs once for each group of chunks of the same length (mixers.py).
"""

from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...kernels.paged import PackedBatch
from ...layers.edits import Edits
from ...loading.loaded import LoadedModel
from ..cache_spec import (
    CacheConfig,
    CacheSpec,
    RecurrentSpec,
    RewindableStateSpec,
    WholePromptStateSpec,
)
from ..step import ForwardInput, Ints
from ..transfer import upload
from .mixers import Group, Mixer, is_mixer
from .packed import PackedRunner
from .packed_mixers import PackedMixer, StatePool, has_kernels
from .packed_ngrams import PackedNgrams, is_ngram_layer

# A scan pads each chunk to as many as 256 tokens, so many short ones would take much memory.
_PREFILLS_AT_ONCE = 8


class HybridRunner(PackedRunner):
    graph_obstacle = "no kernel covers the model's mixers here"

    def __init__(self, loaded: LoadedModel, num_blocks: int, num_states: int) -> None:
        super().__init__(loaded, num_blocks)
        # A pool's first slots belong to the state indices, and the rest to the snapshots.
        self._first_snapshot = num_states
        # Every mixer starts in this list. `pack_mixers` moves its states to the second pool.
        self._mixers = [Mixer(m, num_states) for m in self._model.modules() if is_mixer(m)]
        self.states = StatePool(num_states, 0)

    def pack_mixers(self, max_drafts: int, edits: Edits) -> bool:
        """After a forward: move the mixers that the kernels cover to them. False if none is."""
        edits.set(self, "states", StatePool(self._first_snapshot, max_drafts))
        kernels = self.loaded.kernels
        others = []
        for mixer in self._mixers:
            if is_ngram_layer(mixer.module):
                PackedNgrams(mixer.module, self.states, kernels).install(edits)
            elif has_kernels(mixer):
                edits.set(mixer.module, "forward", PackedMixer(mixer.module, self.states, kernels))
            else:
                others.append(mixer)
        has_moved = len(others) < len(self._mixers)
        edits.set(self, "_mixers", others)
        if not others:
            edits.set(self, "graph_obstacle", "")
        return has_moved

    def expect_drafts(self, max_drafts: int) -> None:
        self.states.max_drafts = 0 if self._mixers else max_drafts

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        packed = (
            RewindableStateSpec(str(layer.device), 0, layer.slot_bytes(self.states.max_drafts))
            for layer in self.states.layers
        )
        return (*super().cache_specs, *map(_spec_of, self._mixers), *packed)

    def allocate(self, cache: CacheConfig) -> None:
        super().allocate(cache)
        self._first_snapshot = cache.num_states
        self.states.allocate(cache.num_states + cache.num_snapshots)
        for mixer in self._mixers:
            mixer.resize(cache.num_states + cache.num_snapshots)

    def forward(self, inputs: ForwardInput, sampled: Tensor | None = None) -> Tensor:
        _check_drafts(inputs, self.states.max_drafts)
        offsets = np.array([self._first_snapshot, 0])
        self._copy(inputs.state_copies)
        self._copy(inputs.snapshot_loads + offsets)
        self._copy((inputs.snapshot_saves + offsets)[:, [1, 0]])
        groups = _group(inputs, self.loaded.device) if self._mixers else []
        with Edits() as edits:
            for mixer in self._mixers:
                edits.set(mixer.module, "forward", partial(mixer.run, groups))
            return super().forward(inputs, sampled)

    def call_model(self, batch: PackedBatch) -> Tensor:
        with self.states.serving(batch):
            return super().call_model(batch)

    def _copy(self, slots: Ints) -> None:
        """`slots` is [copies, 2]: source and target."""
        if not len(slots):
            return
        self.states.copy(*slots.T.tolist())
        if self._mixers:
            sources, targets = upload(np.ascontiguousarray(slots), self.loaded.device).T
            for mixer in self._mixers:
                mixer.copy(sources, targets)


def _spec_of(mixer: Mixer) -> CacheSpec:
    kind = WholePromptStateSpec if mixer.wants_whole_prompts else RecurrentSpec
    return kind(str(mixer.device), 0, mixer.state_bytes)


def _check_drafts(inputs: ForwardInput, most: int) -> None:
    """The kernels would give wrong results for drafts that do not fit the states' rings."""
    counts = np.append(inputs.num_drafts, inputs.num_accepted)
    if not counts.any():
        return
    follow_one_token = (inputs.num_tokens - inputs.num_drafts)[inputs.num_drafts > 0] == 1
    if counts.min() < 0 or counts.max() > most or not follow_one_token.all():
        raise ValueError(f"recurrent layers can take back up to {most} drafts after one token")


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
