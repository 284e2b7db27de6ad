"""Reads a step's last hidden states, which transformers calls `hidden_states[-1]`."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..step import ForwardInput
from ..transfer import upload
from .runner import Runner


def forward_with_states(
    runner: Runner, inputs: ForwardInput, sampled: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The logits, and the states of `inputs.hidden_rows` in fp32."""
    calls: list[Tensor] = []  # each [tokens, hidden]

    def keep(module: Any, args: Any, output: Any) -> None:
        calls.append(output.last_hidden_state[0])

    with _body(runner.loaded.model).register_forward_hook(keep):
        logits = runner.forward(inputs, sampled)
    states = calls[0][-len(inputs.token_ids) :] if len(calls) == 1 else _new_states(calls, inputs)
    device = runner.loaded.device
    return logits, states.to(device)[upload(inputs.hidden_rows, device)].float()


def _body(model: Any) -> Any:
    """The text model without its head. `get_decoder` may also give the head, or both."""
    decoder = model.get_decoder()
    outer = decoder if isinstance(decoder, PreTrainedModel) else model
    if not outer.can_generate():
        return outer
    return next(child for child in outer.children() if isinstance(child, PreTrainedModel))


def _new_states(calls: list[Tensor], inputs: ForwardInput) -> Tensor:
    """The fallback runner takes a chunk whole, token by token, or after all earlier tokens."""
    remaining = iter(calls)
    parts = []
    for num_missing in inputs.num_tokens.tolist():
        while num_missing:
            parts.append(next(remaining)[-num_missing:])
            num_missing -= len(parts[-1])
    return torch.cat(parts)
