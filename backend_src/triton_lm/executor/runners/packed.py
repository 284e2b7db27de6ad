"""Runs a whole batch as one padding-free forward over the paged cache."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ...kernels.paged import Layout, PackedBatch
from ...layers.edits import Edits
from ...layers.lora import skipping_loras, using_loras
from ...loading.loaded import LoadedModel
from ...loading.self_check import Unsupported
from ..cache_spec import CacheConfig, CacheSpec
from ..step import ForwardInput
from ..transfer import fill_placeholders, upload
from .graphs import Graphs
from .inline_attention import InlineAttention, is_inline
from .layout import lay_out
from .masks import CHUNKED
from .paged_cache import IMPLEMENTATION, WITH_NOTES, PagedCache
from .positions import Positions
from .rotary_tables import RotaryTables
from .runner import Runner
from .score_biases import ScoreBiases
from .vectors import give_axes, give_vectors

# transformers' layer types. A hybrid layer has a recurrent mixer beside its attention.
_FULL = {"full_attention", "hybrid"}
_SLIDING = {"sliding_attention", "hybrid_sliding"}
# These have an indexer or a compressor, which `sparse/` runs.
_FULL |= {"indexed_attention"}
_SLIDING |= {"compressed_sparse_attention", "heavily_compressed_attention"}
_NO_ATTENTION = {"linear_attention", "conv", "mlp", "moe"}


def _windows(config: Any, context: int) -> list[int]:
    """Each attention layer's window or chunk by the config; `context` where it has none."""
    text = config.get_text_config(decoder=True)
    window = min(getattr(text, "sliding_window", None) or context, context)
    count = getattr(text, "decoder_layers", None) or text.num_hidden_layers  # BART has two counts
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * count
    sizes = dict.fromkeys(_FULL, context) | dict.fromkeys(_SLIDING, window)
    if _SLIDING.isdisjoint(kinds):  # a note could not tell the two apart
        sizes[CHUNKED] = min(getattr(text, "attention_chunk_size", None) or context, context)
    if others := set(kinds) - set(sizes) - _NO_ATTENTION:
        raise Unsupported(f"it has layers of the type {', '.join(sorted(others))}")
    return [sizes[kind] for kind in kinds if kind not in _NO_ATTENTION]


class PackedRunner(Runner):
    name = "packed"
    cache: PagedCache
    graph_obstacle = ""

    def __init__(self, loaded: LoadedModel, num_blocks: int) -> None:
        """Refuses the models whose faults the self-check's short sequences would miss."""
        super().__init__(loaded)
        self.never_waits = not loaded.is_offloaded and loaded.last_device is not None
        config = self._model.config
        self._takes_rows = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        self._windows = _windows(config, loaded.context)
        self._positions = Positions(self._model)
        self._rotary = RotaryTables(loaded)
        self._biases = ScoreBiases(loaded)
        self._inline = [InlineAttention(m) for m in self._model.modules() if is_inline(m)]
        self.cache = PagedCache(num_blocks, loaded.kernels)
        # The first forward learns the windows from notes. MPT's attention needs a mask every time.
        self._implementation = WITH_NOTES if self._inline else IMPLEMENTATION
        has_windows = any(window < loaded.context for window in self._windows)
        config._attn_implementation = WITH_NOTES if has_windows else self._implementation
        # Nothing is padded, and looking for padding reads the ids on the host.
        self._model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None

    def check_layers(self) -> None:
        """After a forward: each layer must have called our attention, with its own window."""
        layers = len(self._windows)
        if self.cache.calls < layers:  # differential attention and looped layers make more
            raise Unsupported(f"its {layers} layers make {self.cache.calls} attention calls")
        context = self.loaded.context
        found = [min(layer.window or context, context) for layer in self.cache.layers]
        has_windows = min([*found, *self._windows, context]) < context
        # The masks are what the stock model obeys. Without them, only the config can tell.
        if has_windows and not self.cache.has_all_notes and found != self._windows:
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
        has_vectors = len(inputs.axis_positions) > 0
        needs_hooks = has_vectors or len(inputs.hidden_rows) > 0  # which a graph does not run
        graphs, bucket = (None, 0) if needs_hooks else self._graphs_for(layout)
        if graphs:
            layout = graphs.pad(layout, bucket)
        flat = upload(layout.flatten(), self.loaded.device)
        if sampled is not None:
            token_ids = flat[: len(layout.token_ids)]
            token_ids.copy_(fill_placeholders(token_ids, sampled))
        skips_slots = self.loaded.lora_slots is not None and not inputs.loras.any()
        if graphs:
            replay = graphs.replay_base if skips_slots else graphs.replay
            return replay(bucket, flat)[:num_rows]
        with Edits() as edits, skipping_loras(skips_slots):
            if has_vectors:
                give_vectors(self.loaded, inputs.vector_places, inputs.vectors, edits)
                give_axes(self.loaded, inputs.axis_positions, edits)
            return self.call_model(PackedBatch(layout, flat))

    def _graphs_for(self, layout: Layout) -> tuple[Graphs | None, int]:
        """The first graphs that can run this step, and the bucket to pad it to."""
        for graphs in self.graphs.values():
            if bucket := graphs.bucket_for(layout):
                return graphs, bucket
        return None, 0

    def call_model(self, batch: PackedBatch) -> Tensor:
        """transformers' own forward, on one row that holds every sequence's tokens."""
        # An index must be on the GPU of the last hidden states. Any GPU takes an array, but waits.
        last_device = self.loaded.last_device
        rows = batch.on(last_device).logit_rows if last_device else batch.layout.logit_rows
        with self.cache.serving(batch), using_loras(batch.loras), Edits() as edits:
            arguments = self._adapt(batch, edits) | self._keep_rows(rows, edits)
            output = self._model(input_ids=batch.token_ids[None], use_cache=False, **arguments)
        if self._model.config._attn_implementation != self._implementation:  # after the first call
            self._model.config._attn_implementation = self._implementation
        logits: Tensor = output.logits[0, : len(rows)]
        return logits.to(self.loaded.device)

    def _adapt(self, batch: PackedBatch, edits: Edits) -> dict[str, Any]:
        """Make the model take one row as many sequences. Returns arguments for its forward."""
        self._rotary.install(edits)
        self._biases.install(batch.positions, edits)
        for attention in self._inline:
            attention.install(edits)
        arguments = self._positions.install(batch.token_ids, batch.model_positions, edits)
        if self._inline:  # without this, transformers reads the positions on the host for a mask
            arguments["attention_mask"] = torch.ones_like(batch.token_ids)[None]
        return arguments

    def _keep_rows(self, rows: Any, edits: Edits) -> dict[str, Any]:
        """Have only these tokens' logits computed. Returns arguments for the model's forward."""
        if self._takes_rows:
            return {"logits_to_keep": rows if len(rows) else 1}  # not every head takes no rows
        kept = rows if len(rows) else slice(1)
        head = self._model.get_output_embeddings()
        # First, before a split model's own hook takes the hidden states to a tied head's GPU.
        hook = head.register_forward_pre_hook(lambda _, args: args[0][:, kept], prepend=True)
        edits.enter_context(hook)
        return {}
