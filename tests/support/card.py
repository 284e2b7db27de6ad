"""Makes the CPU pass for a GPU of a given size, which several processes share.

It keeps its own account of the weights and of the cache's tensors, and runs out as a GPU would.
"""

import importlib
import os
import shutil
from pathlib import Path

import psutil
import torch


def pretend(package, folder, total, patch=setattr):
    folder, held = Path(folder), {}

    def module(name):
        return importlib.import_module(f"{package}.{name}")

    def take(owner, size):
        if size - held.get(owner, 0) > total - used(folder):
            raise torch.OutOfMemoryError("the pretend card is out of memory")
        held[owner] = size
        (scratch := folder / f"{os.getpid()}.new").write_text(str(sum(held.values())))
        scratch.replace(scratch.with_suffix(".held"))

    layer_class = module("kernels.paged").AttentionLayer
    loader_class = module("loading.loader").CheckpointLoader

    def allocate(layer, num_blocks, real=layer_class.allocate):
        take(id(layer), num_blocks * layer.block_bytes)
        real(layer, num_blocks)

    def read(loader, precision, real=loader_class._read):
        model, quantizer = real(loader, precision)
        take(id(model), model.get_memory_footprint())
        return model, quantizer

    patch(layer_class, "allocate", allocate)
    patch(loader_class, "_read", read)
    patch(module("devices.memory.ledger"), "ROOT", folder)
    patch(module("devices.memory.plan"), "_CUDA_CONTEXT", 0)
    driver = module("devices.memory.driver")
    patch(driver, "card_id", lambda device: "pretend")
    patch(driver, "total_and_free", lambda device: (total, total - used(folder)))


def used(folder):
    accounts = folder.glob("*.held")
    return sum(int(file.read_text()) for file in accounts if psutil.pid_exists(int(file.stem)))


def put_on_card(model_dir, folder, total):
    """For a stamp."""
    engine = model_dir / "1/triton_lm/engine"
    shutil.copy(__file__, engine)
    with (engine / "startup.py").open("a") as file:  # which only the engine's process imports
        file.write("from .card import pretend\n")
        file.write(f"pretend(__package__.removesuffix('.engine'), {str(folder)!r}, {total})\n")
