"""A checkpoint's own head for multi-token prediction (MTP).

Its layer is of the model's own class. Of a head with several layers, the first is used for every
draft.
"""

import copy
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..architectures import quantization_of
from .parts import NORMED, Borrowed, HeadInput, HeadLayout, last_norm, norm_like, state_width

_COUNTS = ("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers")
_INPUT = "model.embed_tokens."
# These two map the start of a stored name to the start of ours. The first that matches counts.
_PAST_THE_LAST_LAYER = {  # DeepSeek V3 and V3.2, and GLM, after `model.layers.N.`
    "embed_tokens.": None,  # these two are copies of the model's
    "shared_head.head.": None,
    "enorm.": f"{_INPUT}embedding_norm.",
    "hnorm.": f"{_INPUT}hidden_norm.",
    "eh_proj.": f"{_INPUT}fc.",
    "shared_head.norm.": "model.norm.",
    "": "model.layers.0.",
}
_UNDER_MTP = {  # Qwen 3.5, Qwen3-Next and Qwen4, after `mtp.`
    "pre_fc_norm_embedding.": f"{_INPUT}embedding_norm.",
    "pre_fc_norm_hidden.": f"{_INPUT}hidden_norm.",
    "fc.": f"{_INPUT}fc.",
    "norm.": "model.norm.",
    "layers.0.": "model.layers.0.",
    "fc_embedding.": f"{_INPUT}embedding_fc.",  # Qwen4 has these three for `fc` and `norm`
    "fc_hidden.": f"{_INPUT}hidden_fc.",
    "hyper_connection_mixer.": "model.hyper_connection_mixer.",
}


class MtpInput(HeadInput):
    def __init__(self, head: Any, table: nn.Module) -> None:
        width = head.config.hidden_size
        super().__init__(table, width)
        self.embedding_norm = norm_like(head)
        self.hidden_norm = norm_like(head)
        self.fc = nn.Linear(2 * width, width, bias=False)

    def join(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        both = torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], -1)
        joined: Tensor = self.fc(both)
        return joined


class StreamsInput(HeadInput):
    """Qwen4's, which adds the token to each stream of the hidden state."""

    def __init__(self, head: Any, table: nn.Module) -> None:
        config = head.config
        width = config.hidden_size
        super().__init__(table, state_width(config))
        norm_class: Any = type(last_norm(head.model).hc_norm)
        norm = partial(norm_class, eps=config.rms_norm_eps)
        self.embedding_norm = norm(width)
        # Each stream by itself, as in transformers. vLLM normalizes them together.
        self.hidden_norm = norm(state_width(config), group_size=width)
        self.embedding_fc = nn.Linear(width, width, bias=False)
        self.hidden_fc = nn.Linear(width, width, bias=False)

    def join(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        token = self.embedding_fc(self.embedding_norm(embedded))
        streams = self.hidden_norm(hidden).unflatten(-1, (-1, token.shape[-1]))
        joined: Tensor = self.hidden_fc(streams) + token[..., None, :]
        return joined.flatten(-2)


def names_a_head(config: Any) -> bool:
    return any(getattr(config.get_text_config(decoder=True), name, 0) for name in _COUNTS)


def find_mtp(model: Any, config: Any, folder: str, names: Collection[str]) -> HeadLayout | None:
    """By the `names` of the stored tensors, since Qwen3-Next's config does not mention its head."""
    text = config.get_text_config(decoder=True)
    num_layers = getattr(text, "num_hidden_layers", 0)
    # A head for several streams reads them before they are mixed, and so its own too.
    read, reread = (num_layers, 1) if _has_streams(text) else (NORMED, NORMED)
    for stem, telltale, starts in (
        (f"layers.{num_layers}.", "enorm.weight", _PAST_THE_LAST_LAYER),
        ("mtp.", "pre_fc_norm_embedding.weight", _UNDER_MTP),
    ):
        for name in names:
            if f".{name}".endswith(f".{stem}{telltale}"):
                rename = partial(_rename, name.removesuffix(telltale), starts)
                reshape = partial(_reshape, model)
                return HeadLayout(folder, _one_layer(config), reshape, rename, (read,), reread)
    return None


def _has_streams(config: Any) -> bool:
    return hasattr(config, "hc_count")


def _rename(prefix: str, starts: dict[str, Any], name: str) -> str | None:
    for stored, ours in starts.items():
        if name.startswith(prefix + stored):
            return None if ours is None else ours + name.removeprefix(prefix + stored)
    return None


def _one_layer(config: Any) -> Any:
    """Unless the config says otherwise, the layer is like the last with attention over all."""
    text = copy.deepcopy(config.get_text_config(decoder=True))
    text.num_mtp_layers = 1
    for key in ("layer_types", "mlp_layer_types"):
        if kinds := getattr(text, key, None):
            whole = [kind for kind in kinds if not kind.startswith(("linear", "sliding"))]
            stated = getattr(text, f"mtp_{key}", None)
            setattr(text, f"mtp_{key}", stated[:1] if stated else (whole or kinds)[-1:])
    own = text.get_mtp_config()
    own.tie_word_embeddings = False
    own.dtype = config.dtype
    if stored := quantization_of(config):
        own.quantization_config = stored
    return own


def _reshape(model: Any, head: Any) -> None:
    table = Borrowed(model.get_input_embeddings())
    if _has_streams(head.config):
        head.model.embed_tokens = StreamsInput(head, table)
        # The model repeats its embedding for each stream, and this one has them all already.
        width = state_width(head.config)
        head.model.layers[0].register_forward_pre_hook(
            lambda _, inputs: inputs[0][..., :width].contiguous()
        )
    else:
        head.model.embed_tokens = MtpInput(head, table)
    last = next(last_norm(model.get_decoder()).parameters())
    head.lm_head = Borrowed(model.get_output_embeddings(), None if last.is_meta else last.device)
