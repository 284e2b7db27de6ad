"""Runs Qwen4's n-gram layer once for a whole packed batch, on the convolution kernel.

The layer looks back twice: at the last few token ids, and through a dilated convolution.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.states import TILE, ConvLayer
from ...kernels.table import Kernels
from ...layers.edits import Edits
from ...layers.stages import is_offloaded
from .packed_mixers import StatePool, require_multiple


def is_ngram_layer(module: nn.Module) -> bool:
    """One whose convolution stays in place."""
    return hasattr(module, "ple_embedding") and not is_offloaded(module.get_submodule("conv1d"))


class PackedNgrams:
    def __init__(self, module: Any, pool: StatePool, kernels: Kernels) -> None:
        self._module = module
        self._pool = pool
        self._kernels = kernels
        self._conv1d = module.conv1d
        self._embedding = module.ple_embedding
        self._embed = self._embedding.forward
        self._dilated: ConvLayer | None = None
        self._delay = _delay_line(self._embedding.ngram_size, self._conv1d.weight.device)

    def install(self, edits: Edits) -> None:
        self._pool.add(self._delay)
        edits.set(self._embedding, "forward", self._embed_ngrams)
        edits.set(self._module, "_short_conv", self._convolve)

    def _embed_ngrams(self, token_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        """[1, T] -> [1, T, size]. Each token's n-gram goes in as a sequence of its own."""
        # Before a sequence's start the kernel reads zeros, and the model wants its EOS.
        eos = self._embedding.eos_token_id
        x = (token_ids[0, :, None] - eos).float().repeat(1, TILE)  # exact below 2 ** 24
        delayed = self._kernels.convolve(x, self._delay, self._pool.batch.on(x.device))
        ngrams = delayed[:, : self._delay.width].long() + eos
        embedded: Tensor = self._embed(ngrams, None)
        return embedded[None, :, -1]

    def _convolve(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        """x and the result are [1, T, channels]."""
        if self._dilated is None:
            require_multiple("number of convolution channels", x.shape[2], TILE)
            self._dilated = ConvLayer(_with_gaps(self._conv1d), self._conv1d.bias, True, x.dtype)
            self._pool.add(self._dilated)
        return self._kernels.convolve(x[0], self._dilated, self._pool.batch.on(x.device))[None]


def _delay_line(width: int, device: torch.device) -> ConvLayer:
    """A convolution whose first channels give its last `width` inputs, the oldest first."""
    return ConvLayer(torch.eye(TILE, width, device=device), None, False, torch.float32)


def _with_gaps(conv1d: nn.Conv1d) -> Tensor:
    """[channels, width]: a dilated convolution's weights, with zeros for the inputs it skips."""
    (dilation,) = conv1d.dilation
    taps = conv1d.weight.detach().squeeze(1)
    weight = taps.new_zeros((len(taps), (taps.shape[1] - 1) * dilation + 1))
    weight[:, ::dilation] = taps
    return weight
