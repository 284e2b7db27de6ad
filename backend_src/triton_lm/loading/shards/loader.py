"""Loads one rank's part of a checkpoint."""

from typing import Any

import torch.distributed as dist

from ...api.settings import parse_device_map
from ...layers.collectives import rank_0_first
from ...quantization.precision import Precision
from ...quantization.quantizer import Quantizer
from ..loader import CheckpointLoader
from .plan import splits_of
from .reading import join_shards, reading_shards


class ShardLoader(CheckpointLoader):
    """For a rank of torch.distributed's default group. All the ranks load together."""

    is_shard = True

    def _read_weights(self, skeleton: Any, quantizer: Quantizer) -> Any:
        splits = splits_of(skeleton, dist.get_world_size())
        with reading_shards(type(skeleton), splits):
            model = super()._read_weights(skeleton, quantizer)
        join_shards(model, splits)
        return model

    def _place(self, precision: Precision, size: int, vocab_size: int) -> dict[str, Any]:
        """Rank 0 finds out for all whether their parts fit, and makes room for them."""
        with rank_0_first():
            if dist.get_rank():
                return {"device_map": parse_device_map(self._settings.device_map)}
            return super()._place(precision, size // dist.get_world_size(), vocab_size)
