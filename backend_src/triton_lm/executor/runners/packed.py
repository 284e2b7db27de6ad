"""Runs a whole batch as one padding-free forward over the paged cache."""

import inspect
from typing import Any

from torch import Tensor

from ...kernels.paged import Layout, PackedBatch
from ...layers.lora import using_loras
from ...loading.loaded import LoadedModel
from ...loading.self_check import Unsupported
from ..cache_spec import CacheConfig, CacheSpec
from ..step import ForwardInput
from ..transfer import fill_placeholders, upload
from .fallback import short_rope_limit
from .graphs import Graphs
from .layout import lay_out
from .paged_cache import IMPLEMENTATION, PagedCache
from .positions import PositionTables
from .runner import Runner

# transformers' layer types. A hybrid layer has a recurrent mixer beside its attention.
_FULL = {"full_attention", "hybrid"}
_SLIDING = {"sliding_attention", "hybrid_sliding"}
# These have an indexer or a compressor, which `sparse/` runs.
_FULL |= {"indexed_attention"}
_SLIDING |= {"compressed_sparse_attention", "heavily_compressed_attention"}
_NO_ATTENTION = {"linear_attention", "conv", "mlp", "moe"}


def _windows(config: Any, context: int) -> list[int]:
    """Each attention layer's sliding window by the config; `context` where it has none."""
    text = config.get_text_config(decoder=True)
    window = min(getattr(text, "sliding_window", None) or context, context)
    count = getattr(text, "decoder_layers", None) or text.num_hidden_layers  # BART has two counts
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * count
    if others := set(kinds) - _FULL - _SLIDING - _NO_ATTENTION:
        raise Unsupported(f"it has layers of the type {', '.join(sorted(others))}")
    return [window if kind in _SLIDING else context for kind in kinds if kind not in _NO_ATTENTION]


class PackedRunner(Runner):
    name = "packed"
    cache: PagedCache
    graph_obstacle = ""

    def __init__(self, loaded: LoadedModel, num_blocks: int) -> None:
        """Refuses the models whose faults the self-check's short sequences would miss."""
        super().__init__(loaded)
        self.never_waits = not loaded.is_split  # accelerate copies through the host
        config = self._model.config
        limit = short_rope_limit(config)
        if 0 < limit < loaded.context:
            raise Unsupported(f"its positions change past {limit} tokens (see --max-model-len)")
        if "logits_to_keep" not in inspect.signature(self._model.forward).parameters:
            raise Unsupported("it cannot compute logits for chosen tokens")
        self._windows = _windows(config, loaded.context)
        self._positions = PositionTables(self._model)
        self.cache = PagedCache(num_blocks, loaded.kernels)
        config._attn_implementation = IMPLEMENTATION
        # Nothing is padded, and looking for padding reads the ids on the host.
        self._model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None

    def check_layers(self) -> None:
        """After a forward: each layer must have called our attention once, with its own window."""
        if self.cache.calls != len(self._windows):
            layers = len(self._windows)
            raise Unsupported(f"its {layers} layers make {self.cache.calls} attention calls")
        context = self.loaded.context
        if [min(layer.window or context, context) for layer in self.cache.layers] != self._windows:
            raise Unsupported("its sliding windows are not given to attention")

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return tuple(self.cache.specs(self.loaded.context))

    def allocate(self, cache: CacheConfig) -> None:
        self.graphs.clear()  # they hold the addresses of the old cache
        self.cache.allocate(cache)

    def forward(self, inputs: ForwardInput, sampled: Tensor | None = None) -> Tensor:
        layout = lay_out(inputs, self.cache.config.num_groups)
        if len(inputs.block_copies):
            sources, targets = upload(inputs.block_copies, self.loaded.device).T
            self.cache.copy_blocks(sources, targets)
        num_rows = len(layout.logit_rows)
        graphs, bucket = self._graphs_for(layout)
        if graphs:
            layout = graphs.pad(layout, bucket)
        flat = upload(layout.flatten(), self.loaded.device)
        if sampled is not None:
            token_ids = flat[: len(layout.token_ids)]
            token_ids.copy_(fill_placeholders(token_ids, sampled))
        if graphs:
            return graphs.replay(bucket, flat)[:num_rows]
        return self.call_model(PackedBatch(layout, flat))

    def _graphs_for(self, layout: Layout) -> tuple[Graphs | None, int]:
        """The first graphs that can run this step, and the bucket to pad it to."""
        for graphs in self.graphs.values():
            if bucket := graphs.bucket_for(layout):
                return graphs, bucket
        return None, 0

    def call_model(self, batch: PackedBatch) -> Tensor:
        """transformers' own forward, on one row that holds every sequence's tokens."""
        # torch refuses an index that is on another GPU than the last layer, and takes any array.
        rows = batch.layout.logit_rows if self.loaded.is_split else batch.logit_rows
        with (
            self.cache.serving(batch),
            self._positions.given(batch.positions),
            using_loras(batch.loras),
        ):
            output = self._model(
                input_ids=batch.token_ids[None],
                position_ids=batch.positions[None],
                use_cache=False,
                logits_to_keep=rows if len(rows) else 1,  # not every head takes no rows
            )
        logits: Tensor = output.logits[0, : len(rows)]
        return logits.to(self.loaded.device)
