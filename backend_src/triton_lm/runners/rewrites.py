"""Swaps modules of a transformers model for faster equals. The caller probes the result."""

import inspect
import sys
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..attention.cache import active
from ..cpu import library, ops
from .fused import Columns, CpuEmbedding, GatedMlp, RmsNorm, SharedProduct
from .linear import CpuLinear, Int8Linear, can_merge, is_linear, num_outputs, product


def rewrite(model: Any, like: Tensor, context: int) -> None:
    """`like` has the dtype and device of the model's activations."""
    kernels = like.is_cpu and library.load() is not None
    native = kernels and like.dtype == torch.float32  # all but the products need fp32 inputs
    if kernels:
        _share_embeddings(model, like)
    for name in [name for name, _ in model.named_modules(remove_duplicate=False) if name]:
        try:
            module = model.get_submodule(name)
        except AttributeError:  # its parent has been replaced
            continue
        if is_linear(module):
            # On a GPU a lone product has no faster form. Mamba reads dt_proj's weight itself.
            if like.is_cpu and not name.endswith("dt_proj"):
                model.set_submodule(name, product(module))
        elif fused := _gated_mlp(module, like, native) or _rms_norm(module, like, native):
            model.set_submodule(name, fused)
        elif hasattr(module, "rope_type"):
            _freeze_rope(module, context)
        elif _merge_qkv(module, like) and native:
            _patch_rotary(sys.modules[type(module).__module__])


def _share_embeddings(model: Any, like: Tensor) -> None:
    """Keep the token table at its stored width, and only once if the output layer shares it."""
    weight = getattr(model.get_input_embeddings(), "weight", None)
    head = model.get_output_embeddings()
    users = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Embedding) and module.weight is weight
    }
    if weight is None or not users:
        return
    ids = torch.randint(len(weight), (1, 64), generator=torch.Generator().manual_seed(0))
    scales = {
        name: weight.new_tensor(float(getattr(module, "embed_scale", 1)))
        for name, module in users.items()
    }
    for name, module in users.items():
        rows = module(ids)
        if rows.dtype != like.dtype or not torch.equal(rows, (weight[ids] * scales[name]).to(like)):
            return
    tied = is_linear(head) and type(head) is not Int8Linear and head.weight is weight
    matrix = ops.Matrix(weight, head.bias if tied else None)
    for name, scale in scales.items():
        model.set_submodule(name, CpuEmbedding(matrix, scale, like))
    if tied:
        model.set_output_embeddings(CpuLinear(matrix, like))


def _computes(module: Any, formula: Callable[[Tensor], Tensor], width: int, like: Tensor) -> bool:
    """Whether a module is this formula, on inputs small and large enough to show clamps."""
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    x = torch.randn(1, 3, width, generator=torch.Generator().manual_seed(0))
    x = (x * torch.tensor([0.003, 1, 30])[:, None]).to(like)
    try:
        expected, got = module(x).float(), formula(x).float()
    except (RuntimeError, AttributeError):
        return False
    finite = expected.isfinite()
    if got.shape != expected.shape or not finite[0, 0].all():
        return False
    largest = expected.where(finite, 0).abs().amax(-1, keepdim=True)
    close = (got - expected).abs() <= max(1e-5, 4 * torch.finfo(like.dtype).eps) * largest
    # In fp16 the large inputs may overflow. They must then do so in both.
    return bool(close.where(finite, ~got.isfinite()).all())


def _gated_mlp(module: Any, like: Tensor, native: bool) -> GatedMlp | None:
    parts = dict(module.named_children())
    if parts.keys() != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return None
    gate, up, down, act = (parts[n] for n in ("gate_proj", "up_proj", "down_proj", "act_fn"))
    if not (can_merge(gate, up) and is_linear(down)):
        return None
    if not _computes(module, lambda x: down(act(gate(x)) * up(x)), num_outputs(down), like):
        return None
    size = num_outputs(gate)
    on_kernel = native and size % 8 == 0 and _computes(act, functional.silu, size, like)
    return GatedMlp(product(gate, up), product(down), None if on_kernel else act)


def _rms_norm(module: Any, like: Tensor, native: bool) -> RmsNorm | None:
    stored = getattr(module, "weight", None) if type(module).__name__.endswith("RMSNorm") else None
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if stored is None or stored.ndim != 1 or stored.dtype != like.dtype or epsilon is None:
        return None
    # Gemma stores weight - 1. Half precision would round the sum, so that is kept in fp32.
    for weight in (stored.detach().clone(), stored.detach().float() + 1):
        norm = RmsNorm(weight, epsilon, on_kernel=native and len(weight) % 8 == 0)
        if _computes(module, norm, len(weight), like):
            return norm
    return None


def _merge_qkv(module: Any, like: Tensor) -> bool:
    """Compute q, k and v in one product, when the first of them is asked for."""
    names = ("q_proj", "k_proj", "v_proj")
    parts = [getattr(module, name, None) for name in names]
    # Only self-attention gives all three the same input.
    if not can_merge(*parts) or getattr(module, "is_causal", False) is not True:
        return False
    shared = SharedProduct(product(*parts), len(names))
    bounds = pairwise(accumulate(map(num_outputs, parts), initial=0))
    for name, (start, end) in zip(names, bounds, strict=True):
        setattr(module, name, Columns(shared, slice(start, end), like))
    return True


def _freeze_rope(module: Any, context: int) -> None:
    """Dynamic RoPE reads the last position on the host in every step, which rules out graphs.

    It changes its frequencies only past its original length, so within that it can stop looking.
    """
    if context > getattr(module, "original_max_seq_len", 0):
        return
    if isinstance(kinds := module.rope_type, dict):  # by type of layer
        module.rope_type = {key: "default" if it == "dynamic" else it for key, it in kinds.items()}
    elif kinds == "dynamic":
        module.rope_type = "default"


def _patch_rotary(modeling: Any) -> None:
    """Replace a modeling file's rotary function. Outside a packed step it stays the stock one."""
    stock: Callable[..., Any] | None = getattr(modeling, "apply_rotary_pos_emb", None)
    if stock is None or stock.__module__ == __name__:
        return
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, 1, 2, 3, 8, generator=generator)
    cos, sin = torch.randn(2, 1, 3, 8, generator=generator)
    try:
        expected = torch.cat(stock(q, k, cos, sin))
    except (TypeError, RuntimeError):
        return
    if not torch.allclose(
        expected, torch.cat([ops.rotate(x, cos, sin) for x in (q, k)]), atol=1e-5
    ):
        return

    def rotary(*args: Any, **kwargs: Any) -> Any:
        if active.get() and len(args) == 4 and not kwargs and ops.can_rotate(*args):
            return ops.rotate(args[0], *args[2:]), ops.rotate(*args[1:])
        return stock(*args, **kwargs)

    modeling.apply_rotary_pos_emb = rotary
