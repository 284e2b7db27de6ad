"""Adds each residual in the launch of the norm that comes next."""

import inspect
from itertools import zip_longest
from typing import Any

from torch import Tensor, nn

from ..layers.edits import Edits, submodules
from ..layers.stages import device_of
from ..loading.loaded import LoadedModel
from .norms import Norm
from .probe import computes


class PreNormForward:
    """The forward of a layer that has only an attention, an MLP and their norms.

    With two norms, the MLP follows the attention, as in Llama and GPT-2. With one, both read the
    same input, as in GPT-J and CodeGen.
    """

    def __init__(self, layer: Any, attention_name: str, next_norm: Norm | None) -> None:
        self._layer = layer
        self._attention_name = attention_name
        self._next_norm = next_norm
        self._norms = _norms_of(layer)
        self._argument_names = list(inspect.signature(layer.forward).parameters)[1:]

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = hidden_states
        kwargs.update(zip(self._argument_names, args, strict=False))
        normed = self._norms[0].forward(x)
        attended = getattr(self._layer, self._attention_name)(normed, **kwargs)[0]
        if len(self._norms) == 1:
            update: Tensor = attended + self._layer.mlp(normed)
        else:
            x = self._norms[1].add(x, attended)
            update = self._layer.mlp(self._norms[1].forward(x))
        return self._next_norm.add(x, update) if self._next_norm else x + update


def fuse_residuals(loaded: LoadedModel, edits: Edits) -> None:
    for _, _, layers in submodules(loaded.model):
        if not isinstance(layers, nn.ModuleList):
            continue
        for layer, following in zip_longest(layers, layers[1:], fillvalue=nn.Module()):
            name = _attention_name(layer)
            if name and device_of(layer) and _is_pre_norm(layer, name, loaded):
                # Where the next layer is elsewhere, the sum goes there alone.
                is_beside = device_of(following) == device_of(layer)
                next_norm = next(iter(_norms_of(following)), None) if is_beside else None
                edits.set(layer, "forward", PreNormForward(layer, name, next_norm))


def _norms_of(layer: nn.Module) -> list[Norm]:
    return [child for child in layer.children() if isinstance(child, Norm)]


def _attention_name(layer: nn.Module) -> str | None:
    """None unless the layer has the right parts, and its attention takes any keyword."""
    parts = {n: m for n, m in layer.named_children() if not isinstance(m, Norm | nn.Dropout)}
    if parts.pop("mlp", None) is None or len(parts) != 1 or len(_norms_of(layer)) not in (1, 2):
        return None
    ((name, attention),) = parts.items()
    takes_keywords = inspect.getfullargspec(inspect.unwrap(attention.forward)).varkw
    return name if takes_keywords and getattr(attention, "is_causal", False) else None


def _is_pre_norm(layer: Any, attention_name: str, loaded: LoadedModel) -> bool:
    """Compare the two forwards, with simple functions in place of the attention and the MLP."""

    def attend(hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return hidden_states.tanh(), None

    others = list(inspect.signature(layer.forward).parameters.values())[1:]
    required = [None for p in others if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    ours = PreNormForward(layer, attention_name, None)
    weight = _norms_of(layer)[0].weight
    with Edits() as stand_ins:
        stand_ins.set(getattr(layer, attention_name), "forward", attend)
        stand_ins.set(layer, "mlp", nn.Softsign())
        return computes(
            lambda x: layer.forward(x, *required), ours, len(weight), loaded, weight.device
        )
