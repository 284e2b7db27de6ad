"""Brings an offloaded module its weights, in a way that graphs can be recorded around."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.hooks import ModelHook
from torch import Tensor, nn

_by_id: "weakref.WeakValueDictionary[int, Fetcher]" = weakref.WeakValueDictionary()


class Fetcher(ModelHook):  # type: ignore[misc]
    """Stands in for accelerate's hook, which allocates and fills a weight in one call.

    Here a graph's memory can hold the weights, and only filling them is left to the host.
    """

    def __init__(
        self, module: nn.Module, stored: Mapping[str, Tensor], device: torch.device
    ) -> None:
        """`stored` reads the module's own parameters, by name, from host memory or from disk."""
        self._stored = stored
        self._device = device
        self._absent = dict(module.named_parameters(recurse=False))  # on `meta`
        _by_id[id(self)] = self

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        weights = [
            torch.empty(absent.shape, dtype=absent.dtype, device=self._device)
            for absent in self._absent.values()
        ]
        _fetch(weights, id(self))
        for name, weight in zip(self._absent, weights, strict=True):
            module._parameters[name] = nn.Parameter(weight, requires_grad=False)
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        module._parameters.update(self._absent)
        return output

    def fill(self, weights: list[Tensor]) -> None:
        for name, weight in zip(self._absent, weights, strict=True):
            weight.copy_(self._stored[name])


@torch.library.custom_op("triton_lm::fetch", mutates_args=("weights",))
def _fetch(weights: list[Tensor], fetcher_id: int) -> None:
    _by_id[fetcher_id].fill(weights)


FETCH = torch.ops.triton_lm.fetch.default  # as a dispatch mode sees it
