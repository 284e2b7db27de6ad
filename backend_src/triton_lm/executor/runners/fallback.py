"""Runs any model that transformers can: one forward and one opaque cache for each sequence."""

import copy
import inspect
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from ...kernels.blocks import BLOCK_SIZE
from ...layers.lora import using_loras
from ...loading.loaded import LoadedModel
from ..cache_spec import CacheConfig, CacheSpec, CrossAttentionSpec, OpaqueSpec
from ..step import ForwardInput
from ..transfer import fill_placeholders, upload
from .runner import copy_and_free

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


@dataclass
class _State:
    """What is kept for one sequence between steps."""

    token_ids: Tensor  # all that have been computed
    encoder: dict[str, Any] = field(default_factory=dict)  # these two are the model's arguments
    cache: dict[str, Any] = field(default_factory=dict)


class FallbackRunner:
    name = "fallback"

    def __init__(self, loaded: LoadedModel, continuation: Continuation) -> None:
        self.loaded, self._model, self._continuation = loaded, loaded.model, continuation
        self._trims = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        self._rope_limit = short_rope_limit(self._model.config)
        self._states: dict[int, _State] = {}

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """The size is an estimate: full keys and values for each of the decoder's tokens."""
        text, device = self._model.config.get_text_config(decoder=True), str(self.loaded.device)
        size = 2 * getattr(text, "hidden_size", 1) * BLOCK_SIZE * self.loaded.dtype.itemsize
        layer: tuple[CacheSpec, ...] = (OpaqueSpec(device, size),)
        if self._model.config.is_encoder_decoder:
            layer += (CrossAttentionSpec(device, 0),)
        return layer * int(getattr(text, "num_hidden_layers", 1))

    def forward(self, inputs: ForwardInput, sampled: Tensor | None = None) -> Tensor:
        device, states = self.loaded.device, self._states
        copy_and_free(states, inputs, copy.deepcopy)
        token_ids = fill_placeholders(upload(inputs.token_ids, device), sampled)
        prompts = upload(inputs.encoder_token_ids, device).split(inputs.num_encoder_tokens.tolist())
        logits, loras = [], upload(inputs.loras, device)
        for i, new in enumerate(token_ids.split(inputs.num_tokens.tolist())):
            index, wanted = int(inputs.slots[i]), int(inputs.num_logits[i])
            with using_loras(loras[i : i + 1]):
                if inputs.starts[i] == 0:
                    states[index] = _State(new[:0], self._encode(prompts[i]))
                rows = self._extend(states[index], new, max(1, wanted))
            logits.append(rows[len(rows) - wanted :])
        return torch.cat(logits)

    def allocate(self, cache: CacheConfig) -> None:
        pass

    def free_states(self) -> None:
        self._states.clear()

    def _encode(self, prompt: Tensor) -> dict[str, Any]:
        if not self._model.config.is_encoder_decoder:
            return {}
        return {"encoder_outputs": self._model.get_encoder()(input_ids=prompt[None])}

    def _extend(self, state: _State, new: Tensor, wanted: int) -> Tensor:
        start, state.token_ids = len(state.token_ids), torch.cat([state.token_ids, new])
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
        state.cache |= {name: it for name, it in output.items() if name in _CACHE_NAMES}
        logits: Tensor = output.logits[0, -wanted:]
        return logits.to(self.loaded.device, copy=True)  # a view would keep all positions alive
