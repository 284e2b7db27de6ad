"""The packed runner for encoder-decoders, such as T5 and BART.

A sequence's prompt goes through the encoder once, with its first chunk. The decoder then runs once
for the whole batch, and only its attention goes sequence by sequence: T5 adds a bias to the scores
and cross-attention is not causal, and the paged kernels do neither.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.modeling_outputs import BaseModelOutput

from ...kernels.blocks import BLOCK_SIZE
from ...layers.edits import Edits
from ...layers.lora import using_loras
from ...loading.loaded import LoadedModel
from ...loading.self_check import Unsupported
from ..cache_spec import CacheSpec, CrossAttentionSpec, OpaqueSpec
from ..step import ForwardInput
from ..transfer import fill_placeholders, upload
from .layout import lay_out
from .paged_cache import unknown_arguments
from .positions import PositionTables
from .runner import Runner

_IMPLEMENTATION = "triton_lm_encoder_decoder"

# A sequence's keys and values [1, heads, tokens, size], by the number of the attention call. The
# tensors are replaced and never changed, so beams can share them.
_State = dict[int, tuple[Tensor, Tensor]]


@dataclass
class _Step:
    """One forward of the decoder. Each list has an entry for each sequence."""

    states: list[_State]
    starts: list[int]
    num_tokens: list[int]
    num_encoder_tokens: list[int]  # 0 except in a first chunk
    biases: dict[int, Tensor] = field(default_factory=dict)  # T5's first layer makes them for all
    # For each attention call so far: whether it was causal, its device, and a token's bytes.
    calls: list[tuple[bool, str, int]] = field(default_factory=list)


_current: ContextVar[_Step] = ContextVar("step")


class EncoderDecoderRunner(Runner):
    name = "packed"

    def __init__(self, loaded: LoadedModel) -> None:
        super().__init__(loaded)
        self._positions = PositionTables(self._model.get_decoder())
        self._calls: list[tuple[bool, str, int]] = []

    def check_layers(self) -> None:
        """After a forward. A window or a bias that we missed may not show in short sequences."""
        text = self._model.config.get_text_config(decoder=True)
        if {is_causal for is_causal, _, _ in self._calls} != {True, False}:
            raise Unsupported("its decoder has an attention of its own")
        if getattr(text, "expert_capacity", None):
            raise Unsupported("requests would compete for its experts' capacity")
        if getattr(text, "sliding_window", None):
            raise Unsupported("its decoder has a sliding window")

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """An encoder's token takes as much as a decoder's, so the same blocks account for both."""
        return tuple(
            OpaqueSpec(device, size * BLOCK_SIZE) if is_causal else CrossAttentionSpec(device, 0)
            for is_causal, device, size in self._calls
        )

    def forward(self, inputs: ForwardInput, sampled: Tensor | None = None) -> Tensor:
        device = self.loaded.device
        layout = lay_out(inputs)
        self._copy_and_free(inputs, dict)
        self._states |= {int(index): {} for index in inputs.slots[inputs.starts == 0]}
        step = _Step(
            [self._states[index] for index in inputs.slots.tolist()],
            inputs.starts.tolist(),
            inputs.num_tokens.tolist(),
            inputs.num_encoder_tokens.tolist(),
        )
        encoded, encoded_loras = self._encode(inputs)
        token_ids = fill_placeholders(upload(inputs.token_ids, device), sampled)
        with Edits() as edits, self._positions.given(upload(layout.positions, device)):
            edits.set(self._model.get_decoder().config, "_attn_implementation", _IMPLEMENTATION)
            edits.callback(_current.reset, _current.set(step))
            edits.enter_context(using_loras(upload(layout.loras, device), encoded, encoded_loras))
            output = self._model(
                decoder_input_ids=token_ids[None],
                encoder_outputs=BaseModelOutput(last_hidden_state=encoded),
                use_cache=False,
            )
        self._calls = step.calls
        logits: Tensor = output.logits[0].to(device)[upload(layout.logit_rows, device)]
        return logits

    def _encode(self, inputs: ForwardInput) -> tuple[Any, Tensor]:
        """The new prompts' encoded tokens [1, tokens, hidden] in a row, and the LoRA of each."""
        device = self.loaded.device
        counts = inputs.num_encoder_tokens
        prompts = upload(inputs.encoder_token_ids, device).split(counts.tolist())
        loras = upload(inputs.loras, device)
        parts = []
        for i in counts.nonzero()[0].tolist():
            with using_loras(loras[i : i + 1]):
                parts.append(self._model.get_encoder()(input_ids=prompts[i][None])[0])
        if parts:
            self._filler = parts[0][:, :1].clone()
            return torch.cat(parts, 1), upload(inputs.loras.repeat(counts), device)
        # The decoder needs some encoder output. With no new prompt, the filler's keys are unused.
        return self._filler, loras[:1]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The tensors are [1, heads, tokens, size]. The model's `position_bias` is not used."""
    step = _current.get()
    if unknown := unknown_arguments(others):
        raise Unsupported(f"attention takes {', '.join(unknown)}")
    call = len(step.calls)
    is_causal = module.is_causal
    step.calls.append((is_causal, str(key.device), key[0, :, 0].nbytes + value[0, :, 0].nbytes))
    if is_causal and getattr(module, "has_relative_attention_bias", False):
        for i, (start, count) in enumerate(zip(step.starts, step.num_tokens, strict=True)):
            step.biases[i] = module.compute_bias(count, start + count, query.device, start)
    counts = step.num_tokens if is_causal else step.num_encoder_tokens
    keys, values = (x[:, :, : sum(counts)].split(counts, 2) for x in (key, value))
    outputs = []
    for i, (state, q) in enumerate(zip(step.states, query.split(step.num_tokens, 2), strict=True)):
        if call not in state:
            state[call] = keys[i].clone(), values[i].clone()  # views would keep the batch's alive
        elif is_causal:
            old_keys, old_values = state[call]
            state[call] = torch.cat([old_keys, keys[i]], 2), torch.cat([old_values, values[i]], 2)
        mask = _causal_mask(q, step.starts[i], step.biases.get(i)) if is_causal else None
        outputs.append(scaled_dot_product_attention(q, *state[call], mask, scale=scaling))
    return torch.cat(outputs, 2).transpose(1, 2), None


def _causal_mask(q: Tensor, start: int, bias: Tensor | None) -> Tensor | None:
    """What to add to the scores [1, heads, n, start + n]."""
    count = q.shape[2]
    mask = None if bias is None else bias.to(q)
    if count == 1:
        return mask
    future = q.new_full((count, start + count), -torch.inf).triu(start + 1)
    return future if mask is None else mask + future


AttentionInterface.register(_IMPLEMENTATION, _attention)
