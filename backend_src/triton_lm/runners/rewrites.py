"""Swaps modules of a transformers model for faster equals. The caller probes the result."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..attention.cache import active
from ..cpu import library, ops
from .linear import Function, Replacement, is_linear, num_outputs, product


def rewrite(model: Any, like: Tensor) -> None:
    """`like` has the dtype and device of the model's activations."""
    native = like.is_cpu and like.dtype == torch.float32 and library.load() is not None
    if native:
        _narrow_embeddings(model, like)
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
        elif _merge_qkv(module, like) and native:
            _patch_rotary(sys.modules[type(module).__module__])


def _narrow_embeddings(model: Any, like: Tensor) -> None:
    """Keep the token table at its stored width, and only once if the output layer shares it."""
    weight = getattr(model.get_input_embeddings(), "weight", None)
    head = model.get_output_embeddings()
    users = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Embedding) and module.weight is weight
    }
    if weight is None or not users or weight.dtype != like.dtype:
        return
    ids = torch.randint(len(weight), (1, 64), generator=torch.Generator().manual_seed(0))
    scales = {name: float(getattr(each, "embed_scale", 1)) for name, each in users.items()}
    if not all(torch.equal(each(ids), weight[ids] * scales[name]) for name, each in users.items()):
        return
    tied = type(head) is nn.Linear and head.weight is weight
    matrix = ops.Matrix(weight, head.bias if tied else None)
    lookup, nbytes = matrix.lookup(), matrix.nbytes
    for name, scale in scales.items():
        scaled = partial(lambda scale, ids: lookup(ids) * scale, scale)
        model.set_submodule(name, Replacement(lookup if scale == 1 else scaled, like, nbytes))
        nbytes = 0
    if tied:
        model.set_output_embeddings(Replacement(matrix, like))


def _computes(module: Any, formula: Function, width: int, like: Tensor) -> bool:
    """Whether a module is this formula, on inputs small and large enough to show clamps."""
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    x = torch.randn(1, 3, width, generator=torch.Generator().manual_seed(0))
    x = (x * torch.tensor([0.003, 1, 30])[:, None]).to(like)
    try:
        expected, got = module(x).float(), formula(x).float()
    except (RuntimeError, AttributeError):
        return False
    tolerance = max(1e-5, 4 * torch.finfo(like.dtype).eps) * expected.abs().amax(-1, keepdim=True)
    return got.shape == expected.shape and bool(((got - expected).abs() <= tolerance).all())


def _gated_mlp(module: Any, like: Tensor, native: bool) -> Replacement | None:
    """down(act(gate(x)) * up(x)), with gate and up as one product."""
    parts = dict(module.named_children())
    if parts.keys() != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return None
    gate, up, down, act = (parts[n] for n in ("gate_proj", "up_proj", "down_proj", "act_fn"))
    if not all(map(is_linear, (gate, up, down))):
        return None
    if not _computes(module, lambda x: down(act(gate(x)) * up(x)), num_outputs(down), like):
        return None
    first, second, size = product(gate, up), product(down), num_outputs(gate)
    both, project, nbytes = first.function, second.function, first.nbytes + second.nbytes
    if native and size % 8 == 0 and _computes(act, functional.silu, size, like):
        return Replacement(lambda x: project(ops.silu_gate(both(x))), like, nbytes)

    def forward(x: Tensor) -> Tensor:
        y = both(x)
        return project(act(y[..., :size]) * y[..., size:])

    return Replacement(forward, like, nbytes)


def _rms_norm(module: Any, like: Tensor, native: bool) -> Replacement | None:
    stored = getattr(module, "weight", None) if type(module).__name__.endswith("RMSNorm") else None
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if stored is None or stored.ndim != 1 or stored.dtype != like.dtype or epsilon is None:
        return None

    def norm(weight: Tensor) -> Function:
        if native and len(weight) % 8 == 0:
            return lambda x: ops.rms_norm(x, weight, epsilon)
        return lambda x: functional.rms_norm(x, weight.shape, weight, epsilon)

    weights = [stored.detach().clone()]
    if (
        like.dtype == torch.float32
    ):  # Gemma stores weight - 1, and half precision would round the sum
        weights.append(stored.detach() + 1)
    equals = (f for f in map(norm, weights) if _computes(module, f, len(stored), like))
    return next((Replacement(f, like, stored.nbytes) for f in equals), None)


def _merge_qkv(module: Any, like: Tensor) -> bool:
    """Compute q, k and v in one product, when the first of them is asked for."""
    names = ("q_proj", "k_proj", "v_proj")
    parts = [getattr(module, name, None) for name in names]
    # Only self-attention gives all three the same input.
    if not all(map(is_linear, parts)) or getattr(module, "is_causal", False) is not True:
        return False
    together, pending = product(*parts), list[Any]()

    def part(columns: slice) -> Function:
        def forward(x: Tensor) -> Tensor:
            if not pending or pending[0] is not x:
                pending[:] = x, together.function(x), len(names)
            y: Tensor = pending[1]
            pending[2] -= 1
            if not pending[2]:
                pending.clear()
            return y[..., columns]

        return forward

    bounds = pairwise(accumulate(map(num_outputs, parts), initial=0))
    for name, (start, end) in zip(names, bounds, strict=True):
        setattr(module, name, Replacement(part(slice(start, end)), like, together.nbytes // 3))
    return True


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
