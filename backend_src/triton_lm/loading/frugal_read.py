"""Reads a checkpoint into a CPU's memory without holding it twice, or wider than it is stored."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import modeling_utils

from ..checkpoint.files import files_of
from ..layers.edits import Edits
from ..layers.linear import is_stock_linear


def stored_half_dtype(folder: Path) -> torch.dtype | None:
    """The 16-bit dtype of all the checkpoint's matrices, if they have one. config.json may lie."""
    dtypes = {
        tensor.dtype
        for file in files_of(folder)
        if file.suffix in (".safetensors", ".bin")
        for tensor in modeling_utils.load_state_dict(str(file), map_location="meta").values()
        if isinstance(tensor, torch.Tensor) and tensor.ndim == 2 and tensor.is_floating_point()
    }
    return dtypes.pop() if dtypes in ({torch.float16}, {torch.bfloat16}) else None


@contextmanager
def matrices_kept_in(dtype: torch.dtype) -> Iterator[None]:
    """Inside, from_pretrained reads linear and embedding weights as `dtype`.

    It gives each weight the dtype of its placeholder. The model works only after `upcast`.
    """

    def narrow(module: nn.Module, name: str, placeholder: nn.Parameter) -> nn.Parameter | None:
        is_new = name == "weight" and placeholder.is_meta and name not in module._parameters
        if is_new and (is_stock_linear(module) or type(module) is nn.Embedding):
            return nn.Parameter(placeholder.to(dtype))
        return None

    with register_module_parameter_registration_hook(narrow):  # type: ignore[arg-type]
        yield


@contextmanager
def unmapped_files() -> Iterator[None]:
    """Inside, from_pretrained reads each tensor into memory that is freed once it is repacked.

    It would otherwise map the file, whose pages stay resident for as long as one bias uses it.
    """

    def open_unmapped(*args: Any, **kwargs: Any) -> Any:
        return safe_open(*args, **kwargs | {"backend": "pread"})

    with Edits() as edits:
        edits.set(modeling_utils, "safe_open", open_unmapped)
        yield
