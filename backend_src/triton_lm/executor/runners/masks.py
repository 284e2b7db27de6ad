"""Learns each layer's window from the mask that the model asks transformers to build for it.

We need no mask, so we answer with a *note*: a tensor of a mask's shape that repeats one integer.
The model hands it to the layers that the mask was for, across devices if need be.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

CHUNKED = "chunked_attention"  # among transformers' types of layer


class Window(NamedTuple):
    size: int  # in tokens; 0 is the whole context
    is_chunked: bool


def write_note(
    q_length: int,
    kv_length: int,
    config: Any,
    device: torch.device,
    local_size: int | None = None,
    **_: Any,
) -> Tensor:
    """Has the signature of transformers' mask functions. A chunk's size is noted as negative."""
    size = local_size or 0
    if CHUNKED in (getattr(config, "layer_types", None) or ()):
        size = -size
    return torch.full((), size, device=device).expand(1, 1, q_length, kv_length)


def is_note(mask: Tensor | None) -> bool:
    """A real mask holds floats or booleans."""
    return mask is not None and mask.dtype == torch.int64 and mask.ndim == 4


def read_note(mask: Tensor | None) -> Window | None:
    """None if the mask is no note. This waits for the device."""
    if mask is None or not is_note(mask):
        return None
    size = int(mask[0, 0, 0, 0])
    return Window(abs(size), size < 0)
