"""The memory of a model's weights once it has loaded, from their shapes."""

import re
from collections.abc import Collection
from contextlib import suppress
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


def weight_bytes(
    model: Any,
    precision: Precision,
    stored: Config,
    half: torch.dtype | None = None,
    split_paths: Collection[str] = (),
    num_ranks: int = 1,
) -> int:
    """On one rank. `stored` is the checkpoint's quantization_config.

    A CPU keeps the large float weights in `half`.
    """
    formats = Quantizer(precision, model, False, AdapterUse.NONE, False).final_formats()
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    total = 0.0
    for key, weight in model.named_parameters():
        path, _, name = key.rpartition(".")
        module = model.get_submodule(path)
        is_stack = name in stack_names(module)
        is_matrix = is_stack or (name == "weight" and is_stock_linear(module))
        width: float = precision.dtype.itemsize
        if stored:
            if is_matrix and module not in tables and not _is_skipped(path, stored):
                width = _stored_width(stored)
        elif key in formats:
            matrices = weight  # [..., outputs, inputs]
            if is_matrix:
                matrices = (matrices_of if is_stack else matrix_of)(module, weight)
            width = _rounded_width(formats[key], matrices.shape[-1], precision.dtype)
        elif half and weight.ndim == 2:
            width = half.itemsize
        total += weight.numel() * width / (num_ranks if path in split_paths else 1)
    return int(total)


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


def _is_skipped(path: str, stored: Config) -> bool:
    """A pattern is a regular expression after `re:`, or else a glob of some of a path's parts."""
    for pattern in (pattern for key in _SKIPPED for pattern in stored.get(key) or ()):
        if pattern.startswith("re:"):
            with suppress(re.error):
                if re.match(pattern.removeprefix("re:"), path):
                    return True
        elif fnmatchcase(f".{path}.", f"*.{pattern}.*"):
            return True
    return False
