"""Reads a checkpoint's JSON configs, and refuses a value of the wrong type by file and key.

transformers drops a generation config that it cannot parse, and a value of the wrong type fails
far from its file. Only well-known keys are checked here, without importing transformers, which
checks the keys of each architecture at load.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from ..api.errors import SetupError, brief

MODEL_CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"  # where vision-language checkpoints used to keep theirs


class _Type(NamedTuple):
    description: str
    annotation: object


def _keys(names_by_type: Mapping[_Type, str]) -> dict[str, _Type]:
    return {name: kind for kind, names in names_by_type.items() for name in names.split()}


_Bit = Annotated[float, msgspec.Meta(ge=0, le=1, multiple_of=1)]  # 0 and 1 pass for flags
_FLAG = _Type("true or false", bool | _Bit)
_INTEGER = _Type("an integer", int)
_INTEGERS = _Type("an integer or a list of them", int | list[int])
_NUMBER = _Type("a number", int | float)
_WHOLE = _Type("a whole number", int | Annotated[float, msgspec.Meta(multiple_of=1)])
_BY_LAYER = _Type("a number or a list of them", float | list[float])
_STRING = _Type("a string", str)
_STRINGS = _Type("a string or a list of them", str | list[str])
_OBJECT = _Type("an object", dict)

_GENERATION_KEYS = _keys(
    {
        _FLAG: "do_sample use_cache renormalize_logits",
        _Type('true, false or "never"', bool | _Bit | Literal["never"]): "early_stopping",
        _STRINGS: "stop_strings",
        _Type("a list such as [[[5, 6], -2.0]]", list[tuple[list[int], float]]): "sequence_bias",
        _NUMBER: "temperature top_p min_p typical_p repetition_penalty length_penalty "
        "epsilon_cutoff eta_cutoff",
        _WHOLE: "top_k max_length min_length max_new_tokens min_new_tokens num_beams "
        "num_return_sequences no_repeat_ngram_size encoder_no_repeat_ngram_size",
        _INTEGER: "bos_token_id decoder_start_token_id forced_bos_token_id",
        _INTEGERS: "eos_token_id pad_token_id forced_eos_token_id",
        _Type("a list of token ids", list[int]): "suppress_tokens begin_suppress_tokens",
        _Type("a list of lists of token ids", list[list[int]]): "bad_words_ids",
    }
)
_MODEL_KEYS = _keys(
    {
        _STRING: "model_type transformers_weights problem_type",
        _Type("a list of strings", list[str]): "architectures layer_types",
        _Type("a string", str | dict): "dtype torch_dtype",  # a composite model's is by part
        _OBJECT: "auto_map text_config quantization_config rope_scaling rope_parameters id2label "
        "sentence_transformers",
        _FLAG: "is_encoder_decoder tie_word_embeddings",
        _INTEGER: "vocab_size hidden_size num_hidden_layers n_embd n_layer n_head d_model "
        "num_labels",
        _NUMBER: "max_position_embeddings n_positions max_seq_len context_length rms_norm_eps "
        "layer_norm_eps layer_norm_epsilon factor original_max_position_embeddings",
        _BY_LAYER: "rope_theta partial_rotary_factor",
        _INTEGERS: "num_attention_heads num_key_value_heads head_dim "
        "intermediate_size sliding_window bos_token_id eos_token_id pad_token_id",
    }
)
_ADAPTER_KEYS = _keys(
    {
        _STRING: "peft_type task_type base_model_name_or_path bias",
        _INTEGER: "r",
        _NUMBER: "lora_alpha lora_dropout",
        _FLAG: "use_rslora use_dora fan_in_fan_out lora_bias",
        _STRINGS: "target_modules exclude_modules layers_pattern",
        _Type("a list of module names", list[str]): "modules_to_save",
        _INTEGERS: "layers_to_transform",
        _OBJECT: "rank_pattern alpha_pattern",
    }
)
_TOKENIZER_KEYS = _keys(
    {
        _STRING: "tokenizer_class padding_side truncation_side",
        _NUMBER: "model_max_length",
        _FLAG: "add_bos_token add_eos_token add_prefix_space legacy split_special_tokens",
        _OBJECT: "added_tokens_decoder",
        _Type("a string", str | dict): "bos_token eos_token pad_token unk_token",
        _Type("a string or a list of named templates", str | list | dict): "chat_template",
        _Type("a list of tokens", list | dict): "additional_special_tokens extra_special_tokens",
    }
)
_KEYS_BY_FILE = {
    MODEL_CONFIG: _MODEL_KEYS,
    GENERATION_CONFIG: _GENERATION_KEYS,
    ADAPTER_CONFIG: _ADAPTER_KEYS,
    MODELOPT_CONFIG: {"quantization": _OBJECT},
    TOKENIZER_CONFIG: _TOKENIZER_KEYS,
    PROCESSOR_TEMPLATE: {"chat_template": _STRING},
}
_NESTED = ("text_config", "rope_scaling", "rope_parameters")
_NEVER_NULL = ("r", "lora_alpha", "lora_dropout")  # PEFT computes with these as they are
CONFIG_FILES = tuple(_KEYS_BY_FILE)


def parse_json(file: Path, encoding: str = "utf-8") -> Any:
    """The default encoding is the one that transformers reads with."""
    try:
        return json.loads(file.read_text(encoding))
    except OSError as error:
        raise SetupError(f"cannot read {str(file)!r} ({error.strerror})") from None
    except ValueError as error:
        raise SetupError(
            f"{str(file)!r} is not JSON ({error}); repair it, and save it as UTF-8 without a BOM"
        ) from None


def read_json(file: Path, encoding: str = "utf-8") -> dict[str, Any]:
    """The object in a JSON file."""
    if not isinstance(values := parse_json(file, encoding), dict):
        raise SetupError(f"{str(file)!r} is not a JSON object; repair it")
    return values


def inside(file: Path, name: object) -> str:
    """A file name from a checkpoint's JSON must not lead a bundle out of its folder."""
    if not isinstance(name, str) or name.startswith("/") or ".." in name.split("/"):
        raise SetupError(f"{str(file)!r} names {brief(name)}, which is no file of its folder")
    return name


def read_configs(folder: Path) -> dict[str, dict[str, Any]]:
    """The checked configs of a checkpoint or an adapter, by file name. Absent ones are left out."""
    configs = {}
    for name, keys in _KEYS_BY_FILE.items():
        if os.path.lexists(file := folder / name):
            # transformers never reads these two files itself, so a BOM in them does no harm.
            is_ours = name in (GENERATION_CONFIG, PROCESSOR_TEMPLATE)
            configs[name] = read_json(file, "utf-8-sig" if is_ours else "utf-8")
            _check(file, configs[name], keys)
    if GENERATION_CONFIG not in configs:  # transformers then takes these from the model's config
        _check(folder / MODEL_CONFIG, generation_settings(configs), _GENERATION_KEYS)
    return configs


def generation_settings(configs: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Where transformers finds them. An old checkpoint has them among its model's config."""
    if GENERATION_CONFIG in configs:
        return configs[GENERATION_CONFIG]
    config = configs.get(MODEL_CONFIG, {})
    parts = (config.get(name) for name in ("decoder", "generator", "text_config"))
    decoder = next((part for part in parts if part and isinstance(part, dict)), {})
    return decoder | {name: value for name, value in config.items() if value is not None}


def _check(file: Path, values: Mapping[str, Any], keys: dict[str, _Type], path: str = "") -> None:
    for key, value in values.items():
        if key not in keys or (value is None and key not in _NEVER_NULL):
            continue
        try:
            msgspec.convert(value, keys[key].annotation)
        except (msgspec.ValidationError, UnicodeError):  # the second is for a lone surrogate
            raise SetupError(
                f"in {str(file)!r}, {path}{key} must be {keys[key].description}, got {brief(value)}"
            ) from None
        if key in _NESTED:
            _check(file, value, keys, f"{path}{key}.")
