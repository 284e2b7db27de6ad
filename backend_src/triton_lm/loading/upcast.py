"""Makes a model take and give fp32 in every layer, while its large weights stay in 16 bits.

Most CPUs have no 16-bit floating point, so torch emulates it slowly. The CPU kernels read 16-bit
weights directly.
"""

from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..kernels.reference.matrix import FloatMatrix
from ..layers.edits import Edits, submodules
from ..layers.embedding import Embedding
from ..layers.linear import as_linear, is_stock_linear
from ..layers.token_table import token_embedding
from .loaded import LoadedModel


def upcast(loaded: LoadedModel, half: torch.dtype, edits: Edits) -> None:
    tokens = token_embedding(loaded.model)
    is_half = half == loaded.precision.dtype
    edits.set(loaded, "dtype", torch.float32)
    for parent, name, module in [(loaded.model, "", loaded.model), *submodules(loaded.model)]:
        own = chain(module.parameters(recurse=False), module.buffers(recurse=False))
        narrow = [tensor for tensor in own if tensor.dtype == half]
        if not narrow:
            continue
        if is_stock_linear(module):
            edits.set(parent, name, as_linear(module, torch.float32))
        elif module is tokens and type(module) is nn.Embedding:
            edits.set(parent, name, Embedding(FloatMatrix(module.weight), torch.float32))
        elif type(module) is nn.Embedding or (is_half and isinstance(module, nn.Embedding)):
            edits.enter_context(module.register_forward_hook(_widen_outputs))
        elif is_half and _is_large(module, narrow):
            hook = partial(_narrow_inputs, half)
            edits.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            edits.enter_context(module.register_forward_hook(_widen_outputs))
        else:  # small weights, and any that would compute in 16 bits where the precision is fp32
            for tensor in narrow:
                edits.set(tensor, "data", tensor.data.float())


def widen_matrices(loaded: LoadedModel) -> None:
    """Give an fp32 model that cannot use our kernels the weights that transformers would read."""
    if loaded.precision.dtype == torch.float32:
        for weight in loaded.model.parameters():
            if weight.dtype == loaded.half_dtype:
                weight.data = weight.data.float()


def _is_large(module: nn.Module, weights: list[Tensor]) -> bool:
    """Whether it has matrices in a form that we do not multiply, such as stacked experts."""
    has_stacks = not isinstance(module, nn.Conv1d) and any(weight.ndim > 2 for weight in weights)
    return has_stacks or isinstance(module, nn.Linear)


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def _narrow_inputs(half: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast((args, kwargs), half)


def _widen_outputs(module: nn.Module, args: Any, outputs: Any) -> Any:
    return _cast(outputs, torch.float32)
