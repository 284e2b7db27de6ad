"""A head that follows the served model's steps, and drafts from the latest one.

Its attention, with its indexer if it has one, is one more layer of the served model's cache, in the
same blocks, so prefix reuse, beams and preemption need not know of it. At position p, that layer
holds what the head makes of the model's hidden state at p and the token at p + 1. So in a shared
prefix, the last entry may have been made with another sequence's next token. That can only cost a
draft.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...api.errors import first_line
from ...layers.edits import Edits
from ...loading.heads.parts import HeadLayout, state_width
from ...loading.self_check import SelfCheck
from ..runners.graphs import Graphs
from ..runners.packed import PackedRunner
from ..startup.record import GraphRecorder
from ..step import ForwardInput, StepInput, ints
from ..transfer import upload
from .hidden_states import HiddenStates
from .writer import KeyWriter


class Head:
    def __init__(
        self,
        served: PackedRunner,
        runner: PackedRunner,
        layout: HeadLayout,
        check: SelfCheck,
        token_budget: int,
        edits: Edits,
    ) -> None:
        """`runner` and `check` are the head's own. `edits` can take it off the served model."""
        loaded = runner.loaded
        self.runner = runner
        self._served = served
        self._token_budget = token_budget
        most = loaded.platform.cheap_tokens // 2  # no more sequences than these ever get drafts
        self._recorder = GraphRecorder(
            runner, runner.cache, most, most, check.vocab_size, check.tolerance
        )
        self._served_states = HiddenStates(served.loaded, layout.reads, token_budget, edits)
        self._own_states = HiddenStates(loaded, (layout.rereads,), most, edits)
        config = layout.config
        self._hidden = torch.zeros(most, state_width(config)).to(loaded.device, loaded.dtype)
        self._input = loaded.model.get_input_embeddings()
        self._input.hidden = self._hidden
        self._writer = KeyWriter(runner, self._from_served)
        self._token_ids = _token_ids(loaded.model, config.vocab_size)
        self._vocab_size = config.vocab_size
        self._followed: ForwardInput | None = None  # the step that `_served_states` are from
        self._drafted = ints(())  # the slots of the step that `_own_states` are from
        edits.set(served.cache, "layers", served.cache.layers + runner.cache.layers)
        # What would fail in every request must fail now, while the model can do without a head.
        trial = ForwardInput.of([runner.cache.first_chunk([0], 1, lora=0)])
        self._writer.forward(trial)

    def follow(self, step: StepInput, sampled: Tensor) -> None:
        """Call it after each step of the served model, with the tokens that it has sampled."""
        inputs = step.forward
        ends = inputs.num_tokens.cumsum()
        rows = np.arange(len(sampled))
        logit_tokens = rows + (ends - inputs.num_logits.cumsum()).repeat(inputs.num_logits)
        following = np.roll(inputs.token_ids, -1)
        following[ends[inputs.num_logits == 0] - 1] = step.next_token_ids
        # After a draft, the sampled token is the right one wherever the row counts at all.
        following[logit_tokens] = -1 - rows  # placeholders
        own = replace(
            inputs,
            token_ids=following,
            num_logits=inputs.num_tokens,  # which is what a decode graph takes
            block_copies=inputs.block_copies[:0],
            axis_positions=ints(()),  # it sees an image through the hidden states alone
        )
        self._writer.forward(own, sampled if len(sampled) else None)
        self._followed = inputs

    def can_draft(self, slot: int, position: int) -> bool:
        return self._row_of(slot, position - 1) is not None

    def draft(self, inputs: ForwardInput, is_first: bool) -> Tensor:
        """A guess at the served model's logits for this step of one token for each sequence."""
        device = self._hidden.device
        slots = inputs.slots.tolist()
        starts = inputs.starts - 1  # a token's entry lies at the position before its own
        if is_first:
            rows = np.array([*map(self._row_of, slots, starts.tolist())], np.int64)
            hidden = self._from_served(upload(rows, device))
        else:
            rows = ints(map(self._drafted.tolist().index, slots))
            hidden = self._own_states.read(upload(rows, device), self._hidden)
        self._hidden[: len(slots)] = hidden
        self._drafted = inputs.slots
        logits = self.runner.forward(replace(inputs, starts=starts))
        if self._token_ids is None:
            return logits
        every_token = logits.new_full((len(logits), self._vocab_size), -torch.inf)
        return every_token.index_copy_(1, self._token_ids, logits)

    def drop_graphs(self) -> None:
        """They hold the addresses of the cache."""
        self.runner.graphs.clear()
        self._writer.graphs.clear()
        self._followed = None

    @torch.inference_mode(False)
    @torch.no_grad()
    def use_cache(self) -> None:
        """Call it whenever the served model has got a new cache, and its own graphs."""
        served = self._served
        loaded = self.runner.loaded
        self.runner.cache.config = self._writer.cache.config = served.cache.config
        if served.graphs and not served.loaded.is_split:
            self._recorder.record()
            sizes = [size for size in loaded.platform.decode_buckets if size <= self._token_budget]
            graphs = Graphs(sizes, self._writer.cache)
            try:
                graphs.record(self._writer.call_model, loaded)
                self._writer.graphs["decode"] = graphs
            except Exception as error:
                loaded.fall_back(f"graphs are off for writing to the cache: {first_line(error)}")
        reports = (f"the draft head: {fallback}" for fallback in loaded.fallbacks)
        served.loaded.fallbacks += [new for new in reports if new not in served.loaded.fallbacks]

    def _from_served(self, rows: slice | Tensor) -> Tensor:
        hidden: Tensor = self._input.project(self._served_states.read(rows, self._hidden))
        return hidden

    def _row_of(self, slot: int, position: int) -> int | None:
        """Of a sequence's token among those of the latest step, if it is there."""
        step = self._followed
        if step is None or slot not in step.slots:
            return None
        chunk = step.slots.tolist().index(slot)
        offset = int(position - step.starts[chunk])
        if not 0 <= offset < step.num_tokens[chunk]:
            return None
        return int(step.num_tokens[:chunk].sum()) + offset


def _token_ids(head: torch.nn.Module, vocab_size: int) -> Tensor | None:
    """The served model's id for each of the head's logits, unless the two are the same."""
    offsets: Tensor | None = getattr(head, "d2t", None)
    if offsets is None:
        return None
    token_ids = torch.arange(len(offsets), device=offsets.device) + offsets
    if not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
        raise ValueError(f"its d2t names tokens outside the vocabulary of {vocab_size}")
    return token_ids
