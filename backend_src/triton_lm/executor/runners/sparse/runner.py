"""The packed runners for models with sparse attention."""

import sys
from typing import Any

from torch import Tensor

from ....kernels.paged import PackedBatch
from ....layers.edits import Edits
from ....layers.lora import loras_of
from ....loading.loaded import LoadedModel
from ....loading.self_check import Unsupported
from ..hybrid import HybridRunner
from ..packed import PackedRunner
from .cache import SparseCache
from .latent import Latent, keep_latent
from .routing import IMPLEMENTATION, hand_over_step, route_functions, running
from .step import Step

_LAYER_TYPES = {"indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention"}


def is_sparse(config: Any) -> bool:
    kinds = getattr(config.get_text_config(decoder=True), "layer_types", None) or ()
    return not _LAYER_TYPES.isdisjoint(kinds)


class SparseRunner(PackedRunner):
    cache: SparseCache

    def __init__(self, loaded: LoadedModel, num_blocks: int, *others: int) -> None:
        self.stock_implementation = loaded.model.config._attn_implementation
        self.modeling_file = sys.modules[type(loaded.model).__module__]
        route_functions(self.modeling_file)
        super().__init__(loaded, num_blocks, *others)
        self.cache = SparseCache(num_blocks, loaded.kernels, loaded.dtype)
        self._attentions = [m for m in self._model.modules() if getattr(m, "is_causal", False)]
        # A LoRA changes the expansion for some tokens only, so its layer caches whole heads.
        self._latents = {
            module: Latent(module, loaded)
            for module in self._attentions
            if hasattr(module, "expand_kv") and not loras_of(module.get_submodule("kv_b_proj"))
        }
        self._seen_windows: list[int] = []

    def check_layers(self) -> None:
        context = self.loaded.context
        if [min(window or context, context) for window in self._seen_windows] != self._windows:
            raise Unsupported("its attention calls do not have the windows of its config")

    def call_model(self, batch: PackedBatch) -> Tensor:
        step = Step(self.cache, batch, self._latents, self.loaded.context)
        self._seen_windows = step.windows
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
