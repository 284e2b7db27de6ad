"""What every kind of head has."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

NORMED = -1  # among the numbers of layers whose inputs are read: the output of the last norm


class HeadLayout(NamedTuple):
    """How to load a head, and what it reads."""

    folder: str
    config: Any  # of a model with one layer
    reshape: Callable[[Any], None]  # makes such a model the head
    rename: Callable[[str], str | None]  # a stored tensor's name in the head; None if it has none
    reads: tuple[int, ...]  # for its first draft: the inputs of these layers of the served model
    rereads: int  # for each later one: the input of this layer of its own


class Borrowed(nn.Module):
    """Calls a layer of the served model. It is no submodule, so no change to a head reaches it."""

    weight: Tensor

    def __init__(self, layer: nn.Module, device: torch.device | None = None) -> None:
        """`device` is where the served model has that layer's input, if not with the head."""
        super().__init__()
        self._device = device
        self._call = layer.__call__
        self.register_buffer("weight", torch.empty(0), persistent=False)  # for its dtype and device

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self._call(x.to(self._device))
        return result.to(self.weight)


class HeadInput(nn.Module, ABC):
    """Joins each token's embedding to the hidden state of the token before it."""

    def __init__(self, table: nn.Module, read_width: int) -> None:
        """`read_width` is the size of all that it reads of the served model for one token."""
        super().__init__()
        self.table = table
        self.hidden: Tensor | None = None  # [at least T, hidden], for the next forward
        self._read_width = read_width

    @property
    def weight(self) -> Any:
        return self.table.weight

    def project(self, states: Tensor) -> Tensor:
        """The served model's states, as the head's own."""
        return states

    def forward(self, token_ids: Tensor) -> Tensor:
        embedded = self.table(token_ids)
        if self.hidden is None:  # the self-check has only tokens, so states are made up from them
            frequencies = torch.arange(self._read_width, device=token_ids.device)
            hidden = self.project((token_ids[..., None] * frequencies).sin().to(embedded))
        else:
            hidden = self.hidden[None, : token_ids.shape[1]]
        return self.join(embedded, hidden)

    @abstractmethod
    def join(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        """The input of the head's layer."""


def state_width(config: Any) -> int:
    """Of a token's hidden state between layers, where Qwen4 has several streams side by side."""
    text = config.get_text_config(decoder=True)
    width: int = text.hidden_size * getattr(text, "hc_count", 1)
    return width


def last_norm(decoder: Any) -> Any:
    """What follows the last layer. Qwen4's also mixes the streams into one."""
    return getattr(decoder, "hyper_connection_mixer", None) or decoder.norm


def norm_like(model: Any) -> nn.Module:
    """Another of the model's norms. Architectures differ in how they store the weight."""
    norm: nn.Module = type(model.model.norm)(
        model.config.hidden_size, eps=model.config.rms_norm_eps
    )
    return norm
