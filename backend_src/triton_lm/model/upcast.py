"""Makes a half-precision model compute in fp32, while its large weights stay in 16 bits.

Most CPUs have no 16-bit arithmetic, so torch emulates it slowly. What half precision saves on a
CPU is memory, and the time taken to read it.
"""

from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .edits import Edits, submodules
from .linear import as_linear, is_stock_linear
from .loaded import LoadedModel


def upcast(loaded: LoadedModel, edits: Edits) -> None:
    half = loaded.precision.dtype
    edits.set(loaded, "dtype", torch.float32)
    for parent, name, module in [(loaded.model, "", loaded.model), *submodules(loaded.model)]:
        own = chain(module.parameters(recurse=False), module.buffers(recurse=False))
        if not (narrow := [tensor for tensor in own if tensor.dtype == half]):
            continue
        if is_stock_linear(module):
            edits.set(parent, name, as_linear(module, torch.float32))
        elif isinstance(module, nn.Embedding):
            edits.enter_context(module.register_forward_hook(_widen_outputs))
        elif isinstance(module, nn.Linear) or any(tensor.ndim > 2 for tensor in narrow):
            # Large weights in a form that we do not multiply, such as stacked experts.
            hook = partial(_narrow_inputs, half)
            edits.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            edits.enter_context(module.register_forward_hook(_widen_outputs))
        else:  # norms, routers and tables of positions
            for tensor in narrow:
                edits.set(tensor, "data", tensor.data.float())


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def _narrow_inputs(half: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast((args, kwargs), half)


def _widen_outputs(module: nn.Module, args: Any, outputs: Any) -> Any:
    return _cast(outputs, torch.float32)
