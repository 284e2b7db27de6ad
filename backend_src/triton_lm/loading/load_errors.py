"""Refuses a load that transformers would complete by guessing."""

from typing import Any

import torch

from ..api.errors import SetupError


def require_whole(report: dict[str, Any]) -> None:
    """transformers fills what it cannot load with random numbers, and the model then babbles."""
    for problem, names in (
        ("lacks", sorted(report["missing_keys"])),
        ("has the wrong shape for", sorted(key for key, *_ in report["mismatched_keys"])),
    ):
        if names:
            raise SetupError(
                f"the checkpoint {problem} {len(names)} of the model's weights, such as "
                f"{', '.join(names[:3])}; check that config.json and the weights belong together"
            )


def require_scales_used(model: torch.nn.Module, report: dict[str, Any]) -> None:
    """Without a quantization_config, transformers takes codes for weights and drops the scales."""
    modules = dict(model.named_modules())
    for key in sorted(report["unexpected_keys"]):
        path, _, name = key.rpartition(".")
        if name in ("weight_scale", "weight_scale_inv") and path in modules:
            raise SetupError(
                f"the checkpoint is quantized, as {key} shows, but config.json has no "
                "quantization_config that explains it; give the checkpoint that it was made from"
            )
