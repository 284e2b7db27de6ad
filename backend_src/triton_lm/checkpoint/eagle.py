"""Reads the config of an EAGLE-3 head, and refuses one that does not fit its model. No torch.

EAGLE, SpecForge and ModelOpt write the config of the head's one layer, with a few more keys. The
`speculators` library writes those keys, and that config under `transformer_layer_config`.
"""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from ..api.errors import SetupError
from .configs import MODEL_CONFIG, read_configs

_Size = Annotated[int, msgspec.Meta(ge=1)]
_VARIANTS = ("norm_before_fc", "fc_norm", "parallel_drafting")  # these need weights that we lack
_STREAM_COUNTS = ("hc_count", "hc_mult")  # of the models with hyper-connections


class EagleConfig(msgspec.Struct):
    layer: dict[str, Any]  # for transformers
    hidden_size: _Size
    num_attention_heads: _Size
    vocab_size: _Size  # the model's
    draft_vocab_size: _Size | None = None  # if it drafts only the most common tokens
    target_hidden_size: _Size | None = None  # the model's, if that is not its own
    norm_before_residual: bool = False
    norm_output: bool = False  # whether its next step reads its state after its last norm
    # The layers whose inputs it reads, and the same counted by outputs, as `eagle_config` does.
    # For the default layers, speculators would write [2, n/2, n-3] and SpecForge [1, n/2-1, n-4].
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    layer_outputs: list[int] | None = None

    def layers_read(self, num_layers: int) -> tuple[int, ...]:
        """The model's layers whose inputs the head reads. `num_layers` is the last one's output."""
        after_outputs = [layer + 1 for layer in self.layer_outputs or ()]
        default = 2, num_layers // 2, num_layers - 3
        return tuple(self.eagle_aux_hidden_state_layer_ids or after_outputs or default)

    def require_fit(self, model_config: Any) -> None:
        """`model_config` is transformers' config of the served model."""
        text = model_config.get_text_config(decoder=True)
        for name in _STREAM_COUNTS:
            if getattr(text, name, None):
                raise SetupError(
                    f"an EAGLE-3 head cannot read the hidden states of {text.model_type}, which "
                    f"have several streams ({name}); leave out draft_model"
                )
        sizes = {
            "hidden_size": self.target_hidden_size or self.hidden_size,
            "vocab_size": self.vocab_size,
        }
        for name, size in sizes.items():
            if size != getattr(text, name):
                raise SetupError(
                    f"the EAGLE-3 head is for a model whose {name} is {size}, and the checkpoint's "
                    f"is {getattr(text, name)}; give the head that was trained for this checkpoint"
                )
        layers = self.layers_read(text.num_hidden_layers)
        if not all(0 <= layer <= text.num_hidden_layers for layer in layers):
            raise SetupError(
                f"the EAGLE-3 head reads the layers {list(layers)}, and the checkpoint has "
                f"{text.num_hidden_layers}; give the head that was trained for this checkpoint"
            )


def read_eagle(folder: Path) -> EagleConfig | None:
    """None if the folder holds an ordinary model."""
    return eagle_of(read_configs(folder).get(MODEL_CONFIG, {}))


def eagle_of(config: dict[str, Any]) -> EagleConfig | None:
    """The same, for the values of a config.json."""
    kind = config.get("speculators_model_type")
    if kind not in (None, "eagle3"):
        raise SetupError(f"the draft model is a head of the kind {kind!a}; give an EAGLE-3 head")
    is_named = any("eagle3" in name.lower() for name in config.get("architectures") or ())
    if not (kind or is_named or "draft_vocab_size" in config):
        return None
    try:
        layer = dict(config.get("transformer_layer_config") or config)
        options = dict(config.get("eagle_config") or {})
        outputs = options.pop("eagle_aux_hidden_state_layer_ids", None)
        values = layer | options | config | {"layer": layer, "layer_outputs": outputs}
        eagle = msgspec.convert(values, EagleConfig)
    except (msgspec.ValidationError, TypeError, ValueError) as error:
        raise SetupError(f"the EAGLE-3 head's config.json is wrong: {error}") from None
    unsupported = [name for name in _VARIANTS if values.get(name)]
    if layer.get("num_hidden_layers", 1) != 1:
        unsupported.append("a num_hidden_layers other than 1")
    if not values.get("use_aux_hidden_state", True):
        unsupported.append("use_aux_hidden_state set to false")
    if unsupported:
        raise SetupError(f"an EAGLE-3 head with {unsupported[0]} is not supported; give another")
    return eagle
