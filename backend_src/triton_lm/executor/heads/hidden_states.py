"""Keeps some hidden states of a model's latest forward, on the device."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...layers.edits import Edits
from ...loading.heads.parts import NORMED, last_norm, state_width
from ...loading.loaded import LoadedModel


class HiddenStates:
    """Hooks copy them to fixed buffers, so a graph that is recorded later does so too."""

    def __init__(
        self, loaded: LoadedModel, layers: tuple[int, ...], most_tokens: int, edits: Edits
    ) -> None:
        """For the inputs of these `layers`, where the last norm counts as one more."""
        decoder = loaded.model.get_decoder()
        width = state_width(loaded.model.config)
        self._buffers: list[Tensor] = []
        for layer in layers:
            module = [*decoder.layers, last_norm(decoder)][layer]
            weight = next(module.parameters())
            device = loaded.device if weight.is_meta else weight.device
            buffer = torch.zeros(most_tokens, width, dtype=loaded.dtype, device=device)
            self._buffers.append(buffer)
            if layer == NORMED:
                edits.enter_context(module.register_forward_hook(partial(_keep_output, buffer)))
            else:
                edits.enter_context(module.register_forward_pre_hook(partial(_keep_input, buffer)))

    def read(self, rows: slice | Tensor, like: Tensor) -> Tensor:
        """[rows, layers * hidden], with the dtype and the device of `like`."""
        parts = [
            buffer[rows if isinstance(rows, slice) else rows.to(buffer.device)].to(like)
            for buffer in self._buffers
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _keep_input(buffer: Tensor, module: Any, inputs: tuple[Tensor, ...]) -> None:
    _keep_output(buffer, module, inputs, inputs[0])


def _keep_output(buffer: Tensor, module: Any, inputs: Any, states: Tensor) -> None:
    buffer[: states.shape[1]].copy_(states[0])
