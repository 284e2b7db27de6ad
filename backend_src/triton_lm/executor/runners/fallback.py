"""Runs any model that transformers can: one forward and one opaque cache for each sequence."""

import copy
import inspect
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from ...kernels.blocks import BLOCK_SIZE
from ...layers.edits import Edits
from ...layers.lora import using_loras
from ...loading.loaded import LoadedModel
from ..cache_spec import CacheSpec, CrossAttentionSpec, OpaqueSpec
from ..step import ForwardInput
from ..transfer import fill_placeholders, upload
from .runner import Runner
from .vectors import give_vectors

# How many tokens the model can add to a cache in one call. With "none", each step starts over.
Continuation = Literal["many", "one", "none"]
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def short_rope_limit(config: Any) -> int:
    """The length past which LongRoPE changes every position's rotation, or 0."""
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    for values in (rope, *rope.values()):  # they may be given for each type of layer
        if isinstance(values, dict) and values.get("rope_type") == "longrope":
            return int(values["original_max_position_embeddings"])
    return 0


@dataclass
class _State:
    """What is kept for one sequence between steps."""

    token_ids: Tensor  # all that have been computed
    encoder: dict[str, Any] = field(default_factory=dict)  # these two are the model's arguments
    cache: dict[str, Any] = field(default_factory=dict)


class FallbackRunner(Runner):
    name = "fallback"

    def __init__(self, loaded: LoadedModel, continuation: Continuation) -> None:
        super().__init__(loaded)
        self._continuation = continuation
        self._trims = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        self._rope_limit = short_rope_limit(self._model.config)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """The size is an estimate: full keys and values for each of the decoder's tokens."""
        text = self._model.config.get_text_config(decoder=True)
        device = str(self.loaded.device)
        size = 2 * getattr(text, "hidden_size", 1) * BLOCK_SIZE * self.loaded.dtype.itemsize
        layer: tuple[CacheSpec, ...] = (OpaqueSpec(device, size),)
        if self._model.config.is_encoder_decoder:
            layer += (CrossAttentionSpec(device, 0),)
        return layer * int(getattr(text, "num_hidden_layers", 1))

    def forward(self, inputs: ForwardInput, sampled: Tensor | None = None) -> Tensor:
        device = self.loaded.device
        self._copy_and_free(inputs, copy.deepcopy)
        token_ids = fill_placeholders(upload(inputs.token_ids, device), sampled)
        prompts = upload(inputs.encoder_token_ids, device).split(inputs.num_encoder_tokens.tolist())
        loras = upload(inputs.loras, device)
        logits = []
        for i, new in enumerate(token_ids.split(inputs.num_tokens.tolist())):
            index = int(inputs.slots[i])
            wanted = int(inputs.num_logits[i])
            with using_loras(loras[i : i + 1]), Edits() as edits:
                self._give_vectors(inputs, i, edits)
                if inputs.starts[i] == 0:
                    self._states[index] = _State(new[:0], self._encode(prompts[i]))
                rows = self._extend(self._states[index], new, max(1, wanted))
            logits.append(rows[len(rows) - wanted :])
        return torch.cat(logits)

    def _give_vectors(self, inputs: ForwardInput, chunk: int, edits: Edits) -> None:
        places = inputs.vector_places - inputs.num_tokens[:chunk].sum()
        is_own = (places >= 0) & (places < inputs.num_tokens[chunk])
        if not is_own.any():
            return
        if self._continuation != "many" or self._rope_limit or len(inputs.axis_positions) > 1:
            raise ValueError("the fallback runner cannot give this model vectors for tokens")
        give_vectors(self.loaded, places[is_own], inputs.vectors[is_own], edits)

    def _encode(self, prompt: Tensor) -> dict[str, Any]:
        if not self._model.config.is_encoder_decoder:
            return {}
        return {"encoder_outputs": self._model.get_encoder()(input_ids=prompt[None])}

    def _extend(self, state: _State, new: Tensor, wanted: int) -> Tensor:
        start = len(state.token_ids)
        state.token_ids = torch.cat([state.token_ids, new])
        if self._continuation == "none" or 0 < start <= self._rope_limit < len(state.token_ids):
            state.cache = {}
            return self._call_model(state, state.token_ids, wanted)
        if start and self._continuation == "one":
            return torch.cat([self._call_model(state, token, 1) for token in new.split(1)])
        return self._call_model(state, new, wanted)

    def _call_model(self, state: _State, token_ids: Tensor, wanted: int) -> Tensor:
        inputs: dict[str, Any] = {"logits_to_keep": wanted} if self._trims else {}
        inputs["decoder_input_ids" if state.encoder else "input_ids"] = token_ids[None]
        use_cache = self._continuation != "none"
        output = self._model(use_cache=use_cache, **inputs, **state.encoder, **state.cache)
        state.cache |= {name: value for name, value in output.items() if name in _CACHE_NAMES}
        logits: Tensor = output.logits[0, -wanted:]
        return logits.to(self.loaded.device, copy=True)  # a view would keep all positions alive
