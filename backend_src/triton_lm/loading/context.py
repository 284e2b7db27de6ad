"""The most tokens that a sequence may have."""

from typing import Any

from ..api.errors import SetupError

_KEYS = (
    "max_position_embeddings",
    "max_decoder_position_embeddings",
    "max_target_positions",
    "n_positions",
    "max_seq_len",
    "context_length",
)
_DEFAULT = 2048  # for models with no position limit, such as BLOOM and Mamba


def choose_context(model: Any, asked: int) -> int:
    """`asked` is the setting max_model_len, or 0."""
    text = model.config.get_text_config(decoder=True)
    limits = (getattr(text, key, None) for key in _KEYS)
    stated = next((limit for limit in limits if isinstance(limit, int) and limit > 0), 0)
    for name, table in model.named_modules():  # RoBERTa's positions start after a padding row
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            stated = min(stated, table.num_embeddings - table.padding_idx - 1)
    limit = max(stated, _yarn_context(text))
    if stated and asked > limit:
        raise SetupError(
            f"max_model_len is {asked} and the checkpoint's limit is {limit}; lower it"
        )
    return asked or stated or _DEFAULT


def _yarn_context(text: Any) -> int:
    """Users add YaRN to a config to stretch its context, and often leave the stated limit as is."""
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") != "yarn":
        return 0
    return int(rope.get("original_max_position_embeddings", 0) * (rope.get("factor") or 1))
