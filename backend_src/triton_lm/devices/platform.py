"""What differs between kinds of device. Code above this asks a `Platform`, and not the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..kernels import table
from ..kernels.cpu.tape import TapeCapture
from ..kernels.reference.matrix import Products
from .captures import Capture, CudaCapture
from .recorder import Recorder, cuda_graph_recorder, tape_recorder


@dataclass(frozen=True)
class Platform:
    # The entries of the kernel table that beat the reference, for activations of a dtype.
    kernels: Callable[[torch.device, torch.dtype, Products], dict[str, Any]]
    recorder: Callable[[torch.device], Recorder]
    capture: Callable[[torch.device], Capture]  # records a split model, stage by stage
    token_budget: int  # the most tokens in a step, unless the user sets that
    cheap_tokens: int  # up to this many, a step's time goes to reading the weights
    decode_buckets: tuple[int, ...]
    pooling_budget: int  # these two are for a model that pools, which has no stream to hold up
    pooling_buckets: tuple[int, ...]
    mixed_buckets: tuple[int, ...] = ()
    is_asynchronous: bool = False  # the host queues work and goes on; a graph cannot call back
    has_own_memory: bool = False  # so a step's share of it must be measured and set aside
    compiles_variants: bool = False  # a kernel is compiled when it first meets each kind of step
    repacks_weights: bool = False  # kernels copy floats to a layout of their own, in 16 bits or 32
    splits_experts: bool = False  # one product for each expert beats one for their whole stack


PLATFORMS = {  # by torch's name for the type of device
    "cpu": Platform(
        kernels=table.fastest_on_cpu,
        recorder=tape_recorder,
        capture=TapeCapture,
        token_budget=256,
        cheap_tokens=9,
        # The arithmetic of larger steps dwarfs the Python.
        decode_buckets=(1, 2, 4, 6, 9, 12, 16, 20, 24, 32),
        pooling_budget=1024,
        pooling_buckets=(16, 32, 48, 64),
        repacks_weights=True,
        splits_experts=True,
    ),
    "cuda": Platform(
        kernels=table.fastest_on_cuda,
        recorder=cuda_graph_recorder,
        capture=CudaCapture,
        token_budget=2048,
        cheap_tokens=64,
        decode_buckets=(1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256),
        mixed_buckets=(32, *range(64, 384, 64), *range(384, 1024, 128), *range(1024, 2049, 256)),
        pooling_budget=8192,
        pooling_buckets=(32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048),
        is_asynchronous=True,
        has_own_memory=True,
        compiles_variants=True,
    ),
}
