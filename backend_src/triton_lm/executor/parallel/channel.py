"""Carries steps from rank 0 to its followers."""

import struct
from datetime import timedelta
from typing import Any

import numpy as np
import safetensors.numpy
import torch
import torch.distributed as dist

from ...layers.collectives import collectives
from ..step import ForwardInput

_IDLE_TIMEOUT = timedelta(days=3650)  # followers wait inside a broadcast for the next request
_HEADER = struct.Struct("<II")  # the length of a step, or else a number of blocks


class Channel:
    """Each step is one broadcast, of a tensor of safetensors bytes, which hold data only.

    All ranks must know a broadcast's size beforehand. So it is guessed from the step before, and
    only a step that is much larger than that one needs a second broadcast for its rest.
    """

    def __init__(self, connect_timeout: timedelta) -> None:
        # On the CPU even for GPUs, since NCCL would keep an idle GPU spinning.
        self._group: Any = dist.new_group(backend="gloo", timeout=connect_timeout)
        self._group.set_timeout(_IDLE_TIMEOUT)
        self._size = _size_after(0)

    def send(self, order: ForwardInput | int) -> None:
        """A step, or the number of blocks to which the cache is resized."""
        data = b"" if isinstance(order, int) else safetensors.numpy.save(vars(order))
        header = _HEADER.pack(len(data), order if isinstance(order, int) else 0)
        message = np.zeros(max(self._size, len(header + data)), np.uint8)
        message.data[: len(header + data)] = header + data
        for part in filter(len, np.split(message, [self._size])):
            self._broadcast(part)
        self._size = _size_after(len(data))

    def receive(self) -> ForwardInput | int:
        data = self._broadcast(np.empty(self._size, np.uint8))
        length, num_blocks = _HEADER.unpack_from(data)
        missing = _HEADER.size + length - len(data)
        if missing > 0:
            data += self._broadcast(np.empty(missing, np.uint8))
        self._size = _size_after(length)
        if num_blocks:
            return int(num_blocks)
        return ForwardInput(**safetensors.numpy.load(data[_HEADER.size : _HEADER.size + length]))

    def _broadcast(self, array: np.ndarray[tuple[int], np.dtype[np.uint8]]) -> bytes:
        collectives["broadcast"] += 1
        dist.broadcast(torch.from_numpy(array), 0, self._group)
        return array.tobytes()


def _size_after(length: int) -> int:
    return max(4096, 2 * length)
