"""The stack's forward, recorded once for each of a few sizes. A step is padded to the next one."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...devices.recorder import Forward, host_reads
from ...kernels.blocks import blocks_for
from ...kernels.paged import Layout
from ...loading.loaded import LoadedModel
from ..runners.layout import empty_layout, pad_mixed
from ..step import Ints, ints
from ..transfer import upload

# Takes a layout, and a tensor with the token types and then that layout's arrays.
StackForward = Callable[[Layout, Tensor], Tensor]


def flatten(layout: Layout, token_types: Ints) -> Ints:
    """Tokens that only pad the layout get the type 0."""
    padding = np.zeros(len(layout.token_ids) - len(token_types), np.int64)
    return np.concatenate([token_types, padding, layout.flatten()])


class Graphs:
    def __init__(
        self,
        loaded: LoadedModel,
        forward: StackForward,
        buckets: list[int],
        most_texts: int,
        num_blocks: int,
    ) -> None:
        """`buckets` ascend, in tokens. The last of the scratch's blocks is for the padding."""
        self._buckets = buckets
        self._most_texts = most_texts
        self._spare_block = num_blocks - 1
        self._replays: dict[int, Forward] = {}
        layouts = [self._pad(empty_layout(1), bucket) for bucket in reversed(buckets)]
        size = len(flatten(layouts[0], ints(()))) + num_blocks + blocks_for(buckets[-1])
        self._input = torch.zeros(size, dtype=torch.int64, device=loaded.device)
        record = loaded.platform.recorder(loaded.device)
        for layout in layouts:  # largest first, so that the rest fit in its memory
            self._set_input(layout, ints(()))
            step = partial(forward, layout, self._input)
            if loaded.platform.compiles_variants:
                step()  # compiling cannot happen during a recording
            if not self._replays and (reads := ", ".join(sorted(host_reads(step)))):
                raise RuntimeError(f"the model reads values on the host ({reads})")
            self._replays[len(layout.token_ids)] = record(step)

    def fits(self, layout: Layout) -> bool:
        return len(layout.token_ids) <= self._buckets[-1]

    def replay(self, layout: Layout, token_types: Ints) -> Tensor:
        """The result of the padded step, valid until the next replay."""
        bucket = self._buckets[bisect_left(self._buckets, len(layout.token_ids))]
        self._set_input(self._pad(layout, bucket), token_types)
        return self._replays[bucket]()

    def _pad(self, layout: Layout, bucket: int) -> Layout:
        return pad_mixed(layout, bucket, min(bucket, self._most_texts), self._spare_block)

    def _set_input(self, layout: Layout, token_types: Ints) -> None:
        flat = upload(flatten(layout, token_types), self._input.device)
        self._input[: len(flat)].copy_(flat)
