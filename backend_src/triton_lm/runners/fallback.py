"""Runs any model that transformers can: one forward and one opaque cache for each sequence."""

import inspect
from typing import Any, Literal

import torch
from torch import Tensor

from ..scheduling.sequence import PAGE_SIZE, Batch, Sequence
from ..transfer import Upload
from .loading import Loaded

# How many tokens the model can add to a cache in one call. With "none", each step starts over.
Continuation = Literal["many", "one", "none"]
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def short_rope_limit(config: Any) -> int:
    """The length past which LongRoPE changes every position's rotation, or 0."""
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if each.get("rope_type") == "longrope":
            return int(each["original_max_position_embeddings"])
    return 0


class FallbackRunner:
    name = "fallback"

    def __init__(self, loaded: Loaded, continuation: Continuation) -> None:
        self.loaded, self._model, self._continuation = loaded, loaded.model, continuation
        self._trims = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        self.fallbacks = loaded.fallbacks
        self._rope_limit = short_rope_limit(self._model.config)

    @property
    def page_bytes(self) -> dict[torch.device, int]:
        """An estimate, as if every layer kept full keys and values."""
        text = self._model.config.get_text_config(decoder=True)
        width = getattr(text, "num_hidden_layers", 1) * getattr(text, "hidden_size", 1)
        return {self.loaded.device: 2 * width * PAGE_SIZE * self.loaded.precision.dtype.itemsize}

    def forward(self, batch: Batch[Sequence], upload: Upload) -> Tensor:
        """The logits [rows, vocab] of each chunk's `logit_positions`, in order."""
        logits = []
        for chunk in batch.chunks:
            sequence, start, wanted = chunk.sequence, chunk.start, len(chunk.logit_positions)
            if self._continuation == "none" or (
                start <= self._rope_limit < chunk.end and self._rope_limit
            ):
                start, sequence.state = 0, None
            tokens = sequence.tokens[start : chunk.end]
            if start and self._continuation == "one":
                rows = torch.cat([self._run(sequence, [token], 1) for token in tokens])
            else:
                rows = self._run(sequence, tokens, max(1, wanted))
            logits.append(rows[len(rows) - wanted :])
        return torch.cat(logits)

    def _run(self, sequence: Sequence, tokens: list[int], wanted: int) -> Tensor:
        model, device = self._model, self.loaded.device
        state: dict[str, Any] = sequence.state or {}
        inputs: dict[str, Any] = {"logits_to_keep": wanted} if self._trims else {}
        ids = torch.tensor([tokens], device=device)
        if model.config.is_encoder_decoder:
            if not state:
                prompt = torch.tensor([sequence.encoder_tokens], device=device)
                state["encoder_outputs"] = model.get_encoder()(input_ids=prompt)
            inputs["decoder_input_ids"] = ids
        else:
            inputs["input_ids"] = ids
        output = model(use_cache=self._continuation != "none", **inputs, **state)
        sequence.state = state | {name: it for name, it in output.items() if name in _CACHE_NAMES}
        logits: Tensor = output.logits[0, -wanted:]
        return logits.to(device, copy=True)  # a view would keep every position's logits alive
