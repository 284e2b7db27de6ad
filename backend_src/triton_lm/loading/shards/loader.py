"""Loads one rank's part of a checkpoint."""

from typing import Any

import torch.distributed as dist

from ...api.settings import parse_device_map
from ...devices.memory.lease import Lease
from ...layers.collectives import rank_0_first
from ...quantization.int8 import quantize_by_rows
from ...quantization.precision import Precision
from ..loaded import LoadedModel
from ..loader import CheckpointLoader
from .plan import splits_of
from .reading import join_shards, reading_shards


class ShardLoader(CheckpointLoader):
    """For a rank of torch.distributed's default group. All the ranks load together."""

    def load(self, lease: Lease) -> LoadedModel:
        loaded = super().load(lease)
        loaded.is_shard = True
        return loaded

    def _precision_to_read(self, precision: Precision) -> Precision:
        """No quantizer reads shards, so they are read as floats and rounded afterwards."""
        return precision.unquantized() if precision.quantizes else precision

    def _read_weights(self, skeleton: Any, precision: Precision) -> Any:
        splits = splits_of(skeleton, dist.get_world_size())
        with reading_shards(type(skeleton), splits):
            model = super()._read_weights(skeleton, precision)
        join_shards(model, splits)
        return model

    def _place(self, precision: Precision, size: int, vocab_size: int) -> dict[str, Any]:
        """Rank 0 finds out for all whether their parts fit, and makes room for them."""
        with rank_0_first():
            if dist.get_rank():
                return {"device_map": parse_device_map(self._settings.device_map)}
            return super()._place(precision, size // dist.get_world_size(), vocab_size)

    def _finish_int8(self, loaded: LoadedModel) -> None:
        quantize_by_rows(loaded.model, loaded.precision.dtype)
