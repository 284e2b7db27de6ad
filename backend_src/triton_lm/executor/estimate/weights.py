"""The memory of a model's weights once it has loaded, from their shapes."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import torch

from ...checkpoint.quantization import Config, weight_schemes
from ...layers.expert_stacks import matrices_of, stack_names
from ...layers.linear import is_stock_linear, matrix_of
from ...quantization.formats import Format
from ...quantization.precision import Precision
from ...quantization.quantizer import AdapterUse, Quantizer

# Each library's name for the list of modules that it has left in floats.
_SKIPPED = (
    *("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules"),
    "llm_int8_skip_modules",
)


@dataclass(frozen=True)
class Storage:
    """How a load keeps the weights."""

    precision: Precision
    stored: Config  # the checkpoint's quantization_config
    has_cpu_kernels: bool = False
    half: torch.dtype | None = None  # in which those keep the large float weights

    def bytes_of(self, model: Any, split_paths: Collection[str] = (), num_ranks: int = 1) -> int:
        """On one rank, which has a part of the modules in `split_paths`."""
        formats = Quantizer(self.precision, model, False, AdapterUse.NONE, False).final_formats()
        total = 0.0
        for key, weight in model.named_parameters():
            width = self._width_of(model, key, formats.get(key))
            parts = num_ranks if key.rpartition(".")[0] in split_paths else 1
            total += weight.numel() * width / parts
        return int(total)

    def _width_of(self, model: Any, key: str, to: Format | None) -> float:
        """The bytes for each weight of one parameter."""
        path, _, name = key.rpartition(".")
        module = model.get_submodule(path)
        weight = model.get_parameter(key)
        dtype = self.precision.dtype
        is_stack = name in stack_names(module)
        is_linear = name == "weight" and is_stock_linear(module)
        is_output = weight is getattr(model.get_output_embeddings(), "weight", None)
        if self.stored:
            skipped = (pattern for entry in _SKIPPED for pattern in self.stored.get(entry) or ())
            if (is_stack or is_linear) and not is_output and not _matches(path, skipped):
                return _stored_width(self.stored)
        elif to and is_stack:
            return _rounded_width(to, matrices_of(module, weight).shape[-1], dtype)
        elif to:
            matrix = matrix_of(module, weight) if is_linear else weight
            return _rounded_width(to, matrix.shape[-1], dtype)
        has_int16 = self.has_cpu_kernels and self.precision.traits.cpu_products == "int16"
        if (self.half and weight.ndim == 2) or (has_int16 and (is_linear or is_output)):
            return 2
        if dtype == torch.float16 and _matches(path, model._keep_in_fp32_modules or ()):
            return 4
        return dtype.itemsize


@cache
def _rounded_width(to: Format, inputs: int, dtype: torch.dtype) -> float:
    """The bytes for each weight with its scales and padding, found by rounding one row."""
    matrix = to.round(torch.linspace(-1, 1, inputs)[None], dtype)
    return sum(int(tensor.nbytes) for tensor in matrix.state_dict().values()) / inputs


def _stored_width(stored: Config) -> float:
    """The bytes for each weight of a quantized layer. Of several schemes, the widest counts."""
    method = stored["quant_method"]
    if method == "compressed-tensors":
        schemes = [scheme["weights"] for scheme in weight_schemes(stored)]
        return max(map(_scheme_width, schemes), default=2)
    if method == "bitsandbytes":
        return _width(4, 64, 4) if stored.get("load_in_4bit") else 1
    if method == "mxfp4":
        return _width(4, 32, 1)
    if method == "modelopt":
        return _width(4, 16, 1) if "FP4" in str(stored["quant_algo"]).upper() else 1
    if method == "fp8":
        return 1
    return _width(stored.get("bits", 4), stored.get("group_size", 128), 3)


def _scheme_width(scheme: Config) -> float:
    group_bytes = 1 if scheme.get("type") == "float" else 2 if scheme.get("symmetric") else 3
    return _width(scheme["num_bits"], scheme.get("group_size") or 0, group_bytes)


def _width(bits: int, group_size: int, group_bytes: int) -> float:
    """`group_bytes` are those of a group's scale and zero."""
    return bits / 8 + (group_bytes / group_size if group_size > 0 else 0)


def _matches(path: str, patterns: Iterable[str]) -> bool:
    """A pattern is a regular expression after `re:`, or else a glob of some of a path's parts."""
    for pattern in patterns:
        if pattern.startswith("re:"):
            with suppress(re.error):
                if re.match(pattern.removeprefix("re:"), path):
                    return True
        elif fnmatchcase(f".{path}.", f"*.{pattern}.*"):
            return True
    return False
