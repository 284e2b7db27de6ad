"""Sorts the fields of transformers' GenerationConfig: applied or refused. The rest are harmless.

`build` and the load both come here. `frontend/defaults.py` applies what passes.
"""

from collections.abc import Mapping
from typing import Any

from .errors import SetupError, brief, suggest
from .request import MAX_BEAMS, MAX_SEQUENCES

Config = Mapping[str, Any]

DEFAULT_TOP_K = 50  # transformers', where a config states none

APPLIED = frozenset(
    (
        *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
        *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "stop_strings"),
        *("num_beams", "num_return_sequences", "length_penalty", "early_stopping"),
        *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "renormalize_logits"),
        *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"),
        *("bos_token_id", "eos_token_id", "decoder_start_token_id"),
        *("forced_bos_token_id", "forced_eos_token_id"),
    )
)
# Each with the value that turns it off.
_SAMPLING_ONLY = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
REFUSED = {
    **_SAMPLING_ONLY,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "watermarking_config": None,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "max_time": None,
    "token_healing": False,  # transformers heals in another way than we do
    "is_assistant": False,
    "assistant_ensemble_weight": None,
}
_LIMITS = {"num_beams": MAX_BEAMS, "num_return_sequences": MAX_SEQUENCES}


def parse_names(value: str) -> list[str]:
    """The fields that `drop_generation_settings` lists."""
    names = [name.strip() for name in value.split(",") if name.strip()]
    known = APPLIED | REFUSED.keys()
    for name in names:
        if name not in known:
            raise ValueError(f"a list of a generation config's settings ({suggest(name, known)})")
    return names


def usable_config(config: Config, dropped: str) -> dict[str, Any]:
    """The values that are set and not dropped. Raises if we could not apply one of them."""
    names = parse_names(dropped)
    kept = {
        name: value for name, value in config.items() if value is not None and name not in names
    }
    if "top_k" in names:
        kept["top_k"] = 0  # an absent one would be DEFAULT_TOP_K
    if faults := _faults(kept):
        raise SetupError(
            f"the checkpoint's generation config sets {', '.join(faults.values())}, which would "
            "change the output and cannot be applied; to serve the model anyway, stamp it with "
            f"--drop-generation-settings {','.join([*names, *faults])}"
        )
    return kept


def _faults(config: Config) -> dict[str, str]:
    """The settings that cannot be applied, each with its description."""
    faults = {}
    for name, limit in _LIMITS.items():
        if config.get(name, 1) > limit:
            faults[name] = f"{name} {config[name]} (the limit is {limit})"
    samples = bool(config.get("do_sample"))
    has_beams = config.get("num_beams", 1) > 1
    if samples and has_beams:
        faults["num_beams"] = f"num_beams {config['num_beams']} together with do_sample"
    is_heeded = {  # by `generate`, which always heeds the others
        **dict.fromkeys(_SAMPLING_ONLY, samples),
        "num_beam_groups": has_beams,
        "penalty_alpha": not (samples or has_beams) and config.get("top_k", DEFAULT_TOP_K) > 1,
    }
    for name, off in REFUSED.items():
        if config.get(name, off) != off and is_heeded.get(name, True):
            faults[name] = f"{name} {brief(config[name])}"
    return faults
