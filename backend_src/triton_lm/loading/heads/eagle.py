"""An EAGLE-3 head: a Llama layer whose attention reads a token's embedding beside its state."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from ...checkpoint.configs import read_configs
from ...checkpoint.eagle import EagleConfig
from ...checkpoint.quantization import stored_quantization
from .parts import NORMED, Borrowed, HeadInput, HeadLayout, norm_like

_LAYER_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "hidden_act", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "mlp_bias"),
    *("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters"),
)
_STARTS = {  # of a stored name, and of ours
    "midlayer.": "model.layers.0.",
    "layers.0.": "model.layers.0.",
    "embed_tokens.": "model.embed_tokens.table.",
    "fc.": "model.embed_tokens.fc.",
    "norm.": "model.norm.",
    "lm_head.": "lm_head.",
    "d2t": "d2t",  # for each token that it can draft: the model's id, minus its own
}


class EagleInput(HeadInput):
    def __init__(self, table: nn.Module, read_width: int, width: int) -> None:
        super().__init__(table, read_width)
        self.fc = nn.Linear(read_width, width, bias=False)

    def project(self, states: Tensor) -> Tensor:
        projected: Tensor = self.fc(states)
        return projected

    def join(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        return torch.cat([embedded, hidden], -1)


class EagleLayer(nn.Module):
    def __init__(self, head: Any, norm_before_residual: bool) -> None:
        """It takes its parts from the head's stock layer."""
        super().__init__()
        stock = head.model.layers[0]
        self.input_layernorm = stock.input_layernorm
        self.hidden_norm = norm_like(head)
        self.self_attn = stock.self_attn
        self.post_attention_layernorm = stock.post_attention_layernorm
        self.mlp = stock.mlp
        self._norm_before_residual = norm_before_residual
        for name in ("q_proj", "k_proj", "v_proj"):
            narrow = getattr(self.self_attn, name)
            wide = nn.Linear(2 * narrow.in_features, narrow.out_features, narrow.bias is not None)
            setattr(self.self_attn, name, wide)

    def forward(self, joined: Tensor, **arguments: Any) -> Tensor:
        embedded, hidden = (half.contiguous() for half in joined.chunk(2, -1))
        normed = self.hidden_norm(hidden)
        both = torch.cat([self.input_layernorm(embedded), normed], -1)
        residual = normed if self._norm_before_residual else hidden
        x: Tensor = residual + self.self_attn(both, **arguments)[0]
        update: Tensor = self.mlp(self.post_attention_layernorm(x))
        return x + update


def eagle_layout(model: Any, eagle: EagleConfig, folder: str, names: Collection[str]) -> HeadLayout:
    """`names` are those of the stored tensors."""
    eagle.require_fit(model.config)
    ours = {_rename(name) for name in names}
    values = {key: eagle.layer[key] for key in _LAYER_KEYS if eagle.layer.get(key) is not None}
    values.setdefault("head_dim", eagle.hidden_size // eagle.num_attention_heads)
    values.setdefault("num_key_value_heads", eagle.num_attention_heads)
    kind = "qwen3" if "model.layers.0.self_attn.q_norm.weight" in ours else "llama"
    config = AutoConfig.for_model(kind, **values, num_hidden_layers=1, tie_word_embeddings=False)
    config.dtype = model.config.dtype  # which `auto` follows: fp16 may not hold states of bf16
    if stored := stored_quantization(read_configs(Path(folder))):
        config.quantization_config = stored
    text = model.config.get_text_config(decoder=True)
    reads = eagle.layers_read(text.num_hidden_layers)
    reshape = partial(_reshape, model, eagle, len(reads) * text.hidden_size, ours)
    return HeadLayout(folder, config, reshape, _rename, reads, NORMED if eagle.norm_output else 1)


def _rename(name: str) -> str | None:
    name = name.removeprefix("model.")
    for stored, ours in _STARTS.items():
        if name.startswith(stored):
            return ours + name.removeprefix(stored)
    return None


def _reshape(
    model: Any, eagle: EagleConfig, read_width: int, names: Collection[str | None], head: Any
) -> None:
    table = head.model.embed_tokens
    if "model.embed_tokens.table.weight" not in names:
        table = Borrowed(model.get_input_embeddings())
    head.model.embed_tokens = EagleInput(table, read_width, eagle.hidden_size)
    head.model.layers[0] = EagleLayer(head, eagle.norm_before_residual)
    num_tokens = eagle.draft_vocab_size or eagle.vocab_size
    head.lm_head = nn.Linear(eagle.hidden_size, num_tokens, bias=False)
    if num_tokens != eagle.vocab_size:
        head.register_buffer("d2t", torch.zeros(num_tokens, dtype=torch.int64))
