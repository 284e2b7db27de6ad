"""Takes the inputs of each part of a split model to the device where that part runs."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakTensorKeyDictionary


class Stages:
    """Does the job of accelerate's hooks, which hold every module and so prevent fusions.

    It hooks only whole parts, such as decoder layers. A tensor that many of them take, such as
    the position embeddings, goes to each device once.
    """

    def __init__(
        self,
        model: Any,
        parts: dict[str, torch.device],
        first_device: torch.device,
        unmoved: Collection[str] = (),
    ) -> None:
        """`parts` are by path. Keyword arguments named in `unmoved` stay where they are."""
        self.devices = list(dict.fromkeys([first_device, *parts.values()]))
        # Of the last hidden states. With several devices, the first forward shows it.
        self.last_device = first_device if len(self.devices) == 1 else None
        self._model = model
        self._parts = parts if len(self.devices) > 1 else {}
        self._unmoved = unmoved
        self._copies = WeakTensorKeyDictionary()  # of each tensor in this forward, by device
        self._hooks: list[RemovableHandle] = []

    def attach(self) -> None:
        """Hook the parts. Call it again after modules have been replaced."""
        self.detach()
        model = self._model
        self._hooks.append(model.register_forward_pre_hook(lambda *_: self._copies.clear()))
        head = model.get_output_embeddings()
        for path, device in self._parts.items():
            part = model.get_submodule(path)
            enter = partial(self._enter, device, part is head)
            self._hooks.append(part.register_forward_pre_hook(enter, with_kwargs=True))

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks.clear()

    def _enter(
        self, device: torch.device, is_head: bool, part: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if is_head:
            self.last_device = args[0].device
        kwargs = {
            name: value if name in self._unmoved else self._moved(value, device)
            for name, value in kwargs.items()
        }
        return self._moved(args, device), kwargs

    def _moved(self, value: Any, device: torch.device) -> Any:
        if type(value) in (tuple, list):
            return type(value)(self._moved(item, device) for item in value)
        if type(value) is dict:
            return {key: self._moved(item, device) for key, item in value.items()}
        if not isinstance(value, Tensor):
            return send_to_device(value, device)  # such as the keys that Gemma's layers share
        if value.device == device:
            return value
        copies = self._copies.setdefault(value, {})
        if device not in copies:
            copies[device] = value.to(device)
        return copies[device]


def device_of(module: nn.Module) -> torch.device | None:
    """Where all its weights are. None if some are offloaded or elsewhere, or if it has none."""
    devices = {weight.device for weight in module.parameters()}
    return devices.pop() if len(devices) == 1 and not is_offloaded(module) else None


def is_offloaded(module: nn.Module) -> bool:
    """Whether any of its weights are fetched for each forward."""
    return any(weight.is_meta for weight in module.parameters())
