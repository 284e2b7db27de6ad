"""Runs a whole batch as one padding-free forward over the paged cache."""

import inspect
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ..attention.cache import IMPLEMENTATION, PagedCache, Unsupported
from ..attention.step import Step, lay_out
from ..scheduling.sequence import Batch, Sequence
from ..transfer import Upload
from .fallback import short_rope_limit
from .graphs import Graphs
from .loading import Loaded


def _windows(config: Any, context: int) -> list[int]:
    """Each layer's sliding window according to the config; `context` where it has none."""
    text = config.get_text_config(decoder=True)
    window = min(getattr(text, "sliding_window", None) or context, context)
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has layers of the type {', '.join(sorted(others))}")
    return [window if kind == "sliding_attention" else context for kind in kinds]


class PackedRunner:
    name = "packed"

    def __init__(self, loaded: Loaded, num_pages: int) -> None:
        """Refuses what a short probe would miss; the caller probes the rest."""
        self.loaded, self._model = loaded, loaded.model
        config = self._model.config
        if config.is_encoder_decoder:
            raise Unsupported("it is an encoder-decoder")
        if 0 < (limit := short_rope_limit(config)) < loaded.context:
            raise Unsupported(f"its positions change past {limit} tokens (see --max-model-len)")
        if "logits_to_keep" not in inspect.signature(self._model.forward).parameters:
            raise Unsupported("it cannot compute logits for chosen tokens")
        self._windows = _windows(config, loaded.context)
        self.cache = PagedCache(num_pages)
        self.graphs: Graphs | None = None
        self.fallbacks = loaded.fallbacks
        config._attn_implementation = IMPLEMENTATION
        # Nothing is padded, and looking for padding reads the ids on the host.
        self._model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None

    def check_layers(self) -> None:
        """After a forward: each layer came to us once, with the window that its mask would have."""
        if self.cache.calls != len(self._windows):
            layers = len(self._windows)
            raise Unsupported(f"its {layers} layers make {self.cache.calls} attention calls")
        context = self.loaded.context
        if [min(layer.window or context, context) for layer in self.cache.layers] != self._windows:
            raise Unsupported("its sliding windows are not given to attention")

    @property
    def page_bytes(self) -> dict[torch.device, int]:
        sizes: Counter[torch.device] = Counter()
        for layer in self.cache.layers:
            sizes[layer.device] += layer.page_bytes
        return sizes

    def forward(self, batch: Batch[Sequence], upload: Upload) -> Tensor:
        """The logits [rows, vocab] of each chunk's `logit_positions`, in order."""
        graphs = self.graphs
        bucket = graphs.bucket_for(batch) if graphs else 0
        layout = lay_out(batch, bucket, self.cache.num_pages)
        upload.put("step", layout.flat)
        if batch.copies:
            upload.put("copies", batch.copies)
            for layer in self.cache.layers:
                layer.copy_pages(*upload.get("copies").T)
        if graphs and bucket:
            return graphs.replay(bucket, upload.get("step"))[: batch.num_tokens]
        return self.run(Step(layout, upload.get("step")))

    def run(self, step: Step) -> Tensor:
        wanted = step.layout.num_logits
        # torch refuses an index that is on another GPU than the last layer, and takes any array.
        rows = step.layout.logit_rows if self.loaded.spread else step.logit_rows
        with self.cache.serving(step):
            output = self._model(
                input_ids=step.token_ids[None],
                position_ids=step.positions[None],
                use_cache=False,
                logits_to_keep=rows if wanted else 1,  # not every head takes no rows
            )
        logits: Tensor = output.logits[0, :wanted]
        return logits.to(self.loaded.device)
