"""Sorts the tensors in a checkpoint's files into quantized layers and the rest."""

import math
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from ...checkpoint.files import files_of
from ...checkpoint.quantization import Config
from .codes import Codes, as_matrix
from .layouts import PART_NAMES, UNUSED_NAMES, count_outputs, unpack

_MASKS = ("bias", "causal_mask")  # older checkpoints store attention's masks, as bytes


class StoredLayer(NamedTuple):
    """One quantized matrix. Its tensors are safetensors' slices, which are read when indexed."""

    path: str
    parts: dict[str, Any]
    outputs: int
    expert: int | None = None  # its place in the parts, where they are stacks

    def read(self, config: Config) -> Codes:
        index = ... if self.expert is None else self.expert
        try:
            return unpack({name: part[index] for name, part in self.parts.items()}, config)
        except KeyError as error:
            raise ValueError(f"{self.path} lacks its {error}") from error
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"in {self.path}, {error}") from error

    def form(self) -> object:
        """Equal for layers that take the same memory."""
        parts = self.parts.items()
        return self.outputs, *((name, part.get_dtype(), *part.get_shape()) for name, part in parts)


class StoredWeights:
    """The files stay open until `resources` closes."""

    def __init__(self, config: Config, folder: Path, resources: ExitStack) -> None:
        self.config = config
        paths = (path for path in files_of(folder) if path.suffix == ".safetensors")
        files = [resources.enter_context(safe_open(path, "pt")) for path in paths]
        # The tensors that are no part of a quantized layer.
        self.others = {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118
        # Both are by the name that the weight has in a checkpoint of floats.
        self.layers = self._take_layers()
        self.stacks = self._take_stacks()

    def problem(self) -> str:
        """Why we cannot read these weights, if we cannot."""
        if not self.layers and not self.stacks:
            return "its safetensors files have no quantized layer"
        for key, tensor in self.others.items():
            path, name = _split(key)
            if name == "scales":  # AWQ divides the activations of some older models by these
                is_unknown = not tensor[...].eq(1).all()
            else:
                is_unknown = f"{path}.weight" in self.layers and name != "bias"
            has_codes = tensor.get_dtype().startswith(("F8", "I8", "U8")) and name not in _MASKS
            if is_unknown or has_codes:
                return f"its tensor {key} is no part of a format that we read"
        return ""

    def loaded_bytes(self, dtype: torch.dtype) -> int:
        """The memory of the weights, where those that are not quantized become `dtype`."""
        alike = defaultdict(list)
        for layer in self.all_layers():
            alike[layer.form()].append(layer)
        size = dtype.itemsize * sum(math.prod(x.get_shape()) for x in self.others.values())
        for layers in alike.values():
            matrix = as_matrix(layers[0].read(self.config))
            size += len(layers) * sum(tensor.nbytes for tensor in matrix.state_dict().values())
        return size

    def all_layers(self) -> list[StoredLayer]:
        return [*self.layers.values(), *(x for stack in self.stacks.values() for x in stack)]

    def _take_layers(self) -> dict[str, StoredLayer]:
        modules: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for key, tensor in self.others.items():
            path, name = _split(key)
            if name in PART_NAMES:
                modules[path][name] = tensor
        layers = {}
        for path, parts in modules.items():
            try:
                outputs = count_outputs(parts)
            except KeyError as error:
                raise ValueError(f"{path} lacks its {error}") from error
            if outputs:
                layers[f"{path}.weight"] = StoredLayer(path, parts, outputs)
                for name in (*parts, *UNUSED_NAMES):
                    self.others.pop(f"{path}.{name}", None)
        return layers

    def _take_stacks(self) -> dict[str, list[StoredLayer]]:
        """gpt-oss has NAME_blocks [experts, outputs, groups, 16], and NAME_scales for them."""
        stacks = {}
        for name in [key.removesuffix("_blocks") for key in self.others if key.endswith("_blocks")]:
            if f"{name}_scales" in self.others:
                blocks = self.others.pop(f"{name}_blocks")
                parts = {"weight": blocks, "weight_scale": self.others.pop(f"{name}_scales")}
                count, outputs, *_ = blocks.get_shape()
                stacks[name] = [StoredLayer(name, parts, outputs, i) for i in range(count)]
        return stacks


def _split(key: str) -> tuple[str, str]:
    """The module's path, and the tensor's name in it. bitsandbytes' names have dots."""
    path, found, rest = key.partition(".weight.")
    if found:
        return path, f"weight.{rest}"
    path, _, name = key.rpartition(".")
    return path, name
