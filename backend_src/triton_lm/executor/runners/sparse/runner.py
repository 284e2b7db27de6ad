"""The packed runners for models with sparse attention."""

import sys
from typing import Any

from torch import Tensor

from ....kernels.paged import PackedBatch
from ....layers.edits import Edits
from ....loading.loaded import LoadedModel
from ....loading.self_check import Unsupported
from ..hybrid import HybridRunner
from ..packed import PackedRunner
from .cache import SparseCache
from .latent import keep_latent, latents_of
from .routing import IMPLEMENTATION, hand_over_step, route_functions, running
from .step import Call, Step

_LAYER_TYPES = {"indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention"}


def is_sparse(config: Any) -> bool:
    return _count_sparse(config) > 0


def _count_sparse(config: Any) -> int:
    kinds = getattr(config.get_text_config(decoder=True), "layer_types", None) or ()
    return sum(kind in _LAYER_TYPES for kind in kinds)


class SparseRunner(PackedRunner):
    cache: SparseCache

    def __init__(self, loaded: LoadedModel, num_blocks: int, *others: int) -> None:
        self.stock_implementation = loaded.model.config._attn_implementation
        self.modeling_file = sys.modules[type(loaded.model).__module__]
        route_functions(self.modeling_file)
        super().__init__(loaded, num_blocks, *others)
        self.cache = SparseCache(num_blocks, loaded.kernels, loaded.dtype)
        self._attentions = [m for m in self._model.modules() if getattr(m, "is_causal", False)]
        self._latents = latents_of(self._attentions, loaded)
        self._calls: list[Call] = []

    def check_layers(self) -> None:
        context = self.loaded.context
        if [min(call.window or context, context) for call in self._calls] != self._windows:
            raise Unsupported("its sliding windows are not given to attention")
        if sum(call.is_sparse for call in self._calls) != _count_sparse(self._model.config):
            raise Unsupported("a layer skips its indexer in a short sequence")

    def call_model(self, batch: PackedBatch) -> Tensor:
        step = Step(self.cache, batch, self._latents, self.loaded.context)
        self._calls = step.calls
        with running(step), Edits() as edits:
            edits.set(self._model.config, "_attn_implementation", IMPLEMENTATION)
            for module in self._attentions:
                hook = module.register_forward_pre_hook(hand_over_step, with_kwargs=True)
                edits.enter_context(hook)
            for module in self._latents:
                edits.set(module, "expand_kv", keep_latent)
            return super().call_model(batch)


class SparseHybridRunner(SparseRunner, HybridRunner):
    """For Qwen4, whose other layers are recurrent."""
