"""Steps recorded once for each of a few sizes, the buckets. A step is padded to the next one."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...devices.recorder import Forward, Recorder, host_reads
from ...devices.stage_recorder import StageRecorder
from ...kernels.paged import Layout, PackedBatch
from ...layers.lora import skipping_loras
from ...loading.loaded import LoadedModel
from .layout import empty_layout, pad_decode, pad_mixed
from .paged_cache import PagedCache


@dataclass
class Graphs:
    """Decode graphs, for steps that want every token's logits: decoding, and checking drafts."""

    buckets: list[int]  # in tokens, ascending
    cache: PagedCache

    def most_sequences(self, bucket: int) -> int:
        """How many sequences this graph has room for, and how many rows of logits it gives."""
        return bucket

    def fits(self, layout: Layout, bucket: int) -> bool:
        return len(layout.logit_rows) == len(layout.token_ids)

    def pad(self, layout: Layout, bucket: int) -> Layout:
        return pad_decode(layout, bucket, self.cache.scratch_block)

    def record(self, call_model: Callable[[PackedBatch], Tensor], loaded: LoadedModel) -> None:
        nothing = empty_layout(self.cache.config.num_groups)
        layouts = {bucket: self.pad(nothing, bucket) for bucket in reversed(self.buckets)}
        # Each device has one input buffer for all buckets, with room for every block table.
        largest = self.buckets[-1]
        tables = self.most_sequences(largest) * self.cache.most_blocks(loaded.context, largest)
        size = len(layouts[largest].flatten()) + tables
        self._inputs = [
            torch.zeros(size, dtype=torch.int64, device=device) for device in loaded.devices
        ]
        self._replays: dict[int, Forward] = {}
        self._base_replays: dict[int, Forward] = {}
        record = _recorder_for(loaded)
        for bucket, layout in layouts.items():  # largest first, so that the rest fit in its memory
            self._set_inputs(torch.from_numpy(layout.flatten()))

            def forward(layout: Layout = layout) -> Tensor:
                batch = PackedBatch(layout, self._inputs[0])
                for flat in self._inputs[1:]:
                    batch.add_copy(flat)
                return call_model(batch)

            if loaded.platform.compiles_variants:
                forward()  # compiling cannot happen during a recording
            if not self._replays and (reads := host_reads(forward)):
                raise RuntimeError(
                    f"the model reads values on the host ({', '.join(sorted(reads))})"
                )
            self._replays[bucket] = record(forward)
            if loaded.lora_slots:  # which would cost every step two launches for each matrix
                with skipping_loras():
                    self._base_replays[bucket] = record(forward)

    def bucket_for(self, layout: Layout) -> int:
        """The size to pad the step to, or 0 if none of these graphs can run it."""
        larger = self.buckets[bisect_left(self.buckets, len(layout.token_ids)) :]
        return larger[0] if larger and self.fits(layout, larger[0]) else 0

    def replay(self, bucket: int, flat: Tensor) -> Tensor:
        """The logits of the padded step, valid until the next replay."""
        self._set_inputs(flat)
        return self._replays[bucket]()

    def replay_base(self, bucket: int, flat: Tensor) -> Tensor:
        """The same for a step with no LoRA, in a model that has slots for them."""
        self._set_inputs(flat)
        return self._base_replays[bucket]()

    def _set_inputs(self, flat: Tensor) -> None:
        """Only the part in use is copied. The room for block tables can be megabytes."""
        for buffer in self._inputs:
            buffer[: len(flat)].copy_(flat)


def _recorder_for(loaded: LoadedModel) -> Recorder:
    if loaded.stages:
        return StageRecorder(loaded.devices, loaded.platform.capture)
    return loaded.platform.recorder(loaded.device)


@dataclass
class MixedGraphs(Graphs):
    """For steps with any mix of prefill and decode."""

    max_sequences: int

    def most_sequences(self, bucket: int) -> int:
        return min(bucket, self.max_sequences)

    def fits(self, layout: Layout, bucket: int) -> bool:
        return max(len(layout.lengths), len(layout.logit_rows)) <= self.most_sequences(bucket)

    def pad(self, layout: Layout, bucket: int) -> Layout:
        return pad_mixed(layout, bucket, self.most_sequences(bucket), self.cache.scratch_block)
