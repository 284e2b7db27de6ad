"""Finds the experts that transformers keeps in stacks, and lets a CUDA graph record them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_GATHERED = 1 << 30  # the most bytes of expert weights that one layer may copy in a step


def stack_names(module: Any) -> tuple[str, ...]:
    """The two stacks of a module that follows transformers' ExpertsInterface; none for others."""
    if not hasattr(module, "has_gate") or getattr(module, "has_post_expert_norm", False):
        return ()
    return ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")


def matrices_of(module: Any, stack: torch.Tensor) -> torch.Tensor:
    """One of the module's stacks as [experts, outputs, inputs]."""
    return stack.mT if module.is_transposed else stack


def expert_weights(model: Any) -> list[torch.Tensor]:
    """The parameters that hold one matrix for each expert: [experts, outputs, inputs]."""
    return [
        weight
        for name, weight in model.named_parameters()
        if weight.ndim == 3 and name.endswith(("up_proj", "down_proj"))
    ]


@contextmanager
def recordable_experts(model: Any, buckets: list[int]) -> Iterator[list[int]]:
    """Inside, the model's experts read nothing on the host. Yields the buckets worth recording.

    transformers' grouped product reads each expert's token count on the host, except where the
    card has a kernel for it. Its batched product instead copies the chosen experts' weights for
    each token, so it suits small steps only. Larger ones run without a graph.
    """
    stacks = expert_weights(model)
    if all(map(_has_grouped_kernel, stacks)):
        yield buckets
        return
    chosen = getattr(model.config.get_text_config(decoder=True), "num_experts_per_tok", None)
    per_token = 2 * max(stack[0].nbytes * (chosen or len(stack)) for stack in stacks)
    stock = model.config._experts_implementation
    model.set_experts_implementation("batched_mm")
    try:
        yield [size for size in buckets if size == 1 or size * per_token <= _GATHERED]
    finally:
        model.set_experts_implementation(stock)


def _has_grouped_kernel(stack: torch.Tensor) -> bool:
    return (
        stack.is_cuda
        and stack.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(stack.device)[0] in (9, 10)
    )
