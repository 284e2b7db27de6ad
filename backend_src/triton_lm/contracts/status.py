"""What an engine has loaded and how busy it is: its answer to the relay's verb STATUS."""

import msgspec
import numpy as np

from ..api.loras import LoraUse
from .base import Arrays

OUTPUT = "num_input_tokens"  # the one output that the engines of every task declare


class Origin(msgspec.Struct):
    name: str  # a hub id, or a folder's own name without its path
    revision: str = ""


class EngineStatus(msgspec.Struct):
    """Of all instances of one version together."""

    checkpoint: Origin
    adapters: dict[str, Origin]  # by the LoRA's name. The one that is merged in has the name ""
    precision: str
    context: int
    num_running: int
    num_waiting: int
    cache_usage: float  # from 0 to 1. A model that pools has no cache, and gives 0
    prefix_tokens: int  # what the prefix cache can hold, which is 0 if there is none
    loras: LoraUse


def pack_status(status: EngineStatus) -> Arrays:
    """JSON, padded with spaces to a whole number of the output's INT32s."""
    data = msgspec.json.encode(status)
    data += b" " * (-len(data) % 4)
    return {OUTPUT: np.frombuffer(data, np.int32)[None].copy()}


def unpack_status(data: bytes) -> EngineStatus:
    return msgspec.json.decode(data, type=EngineStatus)
