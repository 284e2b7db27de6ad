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
        # A two-way image can make a step too long for a buffer. No graph runs such a step.
        self._oversized: dict[int, Tensor] = {}  # by the buffer's number
        for number, layer in enumerate(layers):
            module = [*decoder.layers, last_norm(decoder)][layer]
            weight = next(module.parameters())
            device = loaded.device if weight.is_meta else weight.device
            buffer = torch.zeros(most_tokens, width, dtype=loaded.dtype, device=device)
            self._buffers.append(buffer)
            if layer == NORMED:
                hook = module.register_forward_hook(partial(self._keep_output, number))
            else:
                hook = module.register_forward_pre_hook(partial(self._keep_input, number))
            edits.enter_context(hook)

    def read(self, rows: slice | Tensor, like: Tensor) -> Tensor:
        """[rows, layers * hidden], with the dtype and the device of `like`."""
        kept = [self._oversized.get(number, fixed) for number, fixed in enumerate(self._buffers)]
        parts = [
            buffer[rows if isinstance(rows, slice) else rows.to(buffer.device)].to(like)
            for buffer in kept
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def forget_oversized(self) -> None:
        """Call it after a step that fits the buffers, since a graph runs no hook."""
        self._oversized.clear()

    def _keep_input(self, number: int, module: Any, inputs: tuple[Tensor, ...]) -> None:
        self._keep_output(number, module, inputs, inputs[0])

    def _keep_output(self, number: int, module: Any, inputs: Any, states: Tensor) -> None:
        buffer = self._buffers[number]
        if states.shape[1] > len(buffer):
            self._oversized[number] = states[0].clone()
        else:
            self._oversized.pop(number, None)
            buffer[: states.shape[1]].copy_(states[0])
