"""The contract of Triton's vLLM backend. It has no batch axis."""

import json
import re
from contextlib import suppress
from typing import Any

from ..errors import RequestError, brief
from ..output import Grid, Output
from ..rules import flag, json_object, many, parse_json, text
from .base import Contract, Decoded, Message, Tensor, build, read_rows, require_neutral, table

OUTPUTS = (
    *table("STRING", "text_output finish_reason logprobs", (-1,)),
    Tensor("cumulative_logprob", "FP32", (-1,)),
    Tensor("num_input_tokens", "UINT32"),
    Tensor("num_output_tokens", "UINT32", (-1,)),
)
_EXTRAS = [tensor.name for tensor in OUTPUTS[1:]]
INPUTS = (
    *table("STRING", "text_input sampling_parameters"),
    *table("BOOL", "stream exclude_input_in_output"),
    *(Tensor(f"return_{name}", "BOOL") for name in _EXTRAS),
)
_ALIASES = {"n": "num_return_sequences", "stop": "stop_words", "logprobs": "num_top_log_probs"}
_DEFAULTS = {
    "max_tokens": 16,
    "temperature": 1,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
}
_NEUTRAL = {
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "detokenize": True,
    "include_stop_str_in_output": False,
    "early_stopping": False,
    **dict.fromkeys(
        ["prompt_logprobs", "truncate_prompt_tokens", "allowed_token_ids", "lora_name"]
    ),
}
_GUIDES = ("guided_decoding", "structured_outputs")
_TEXTS = ("stop", "cache_salt", "lora_name")


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    values = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if isinstance(value, str) and name not in _TEXTS:  # numbers and flags may come as strings
            with suppress(RequestError):
                values[name] = parse_json(name, value.lower() if value.isalpha() else value)
    require_neutral(values, _NEUTRAL)
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    if values.get("top_k") == -1:
        values["top_k"] = 0
    if flag("use_beam_search", values.pop("use_beam_search", False)):
        values["beam_width"] = values.pop("best_of", None) or values.get("n", 1)
    require_neutral(values, {"best_of": values.setdefault("n", 1)})
    for name in _GUIDES:
        if (guide := values.pop(name, None)) is not None:
            kind, source = _guide(name, json_object(name, guide))
            values |= {"guided_decoding_guide_type": kind, "guided_decoding_guide": source}
    return values


def _guide(name: str, options: dict[str, Any]) -> tuple[str, Any]:
    match [(key, value) for key, value in options.items() if value not in (None, False)]:
        case [("json_object", True)]:
            return "json", ""
        case [("json", schema)]:
            return "json_schema", json.dumps(json_object(name, schema))
        case [("regex", pattern)]:
            return "regex", pattern
        case [("grammar", grammar)]:
            return "ebnf_grammar", grammar
        case [("choice", words)]:
            special = re.compile(r"[\\.+*?()|\[\]{}^$]")
            choices = many(text(1024), 1024)(name, words)
            return "regex", "|".join(special.sub(r"\\\g<0>", word) for word in choices)
    problem = f"needs one of json, json_object, regex, grammar and choice, got {brief(options)}"
    raise RequestError(name, problem)


def _log_probs(output: Output) -> str:
    positions = []
    for token in output.tokens:
        ranked = [(i, value, rank) for rank, (i, value) in enumerate(token.top, 1)]
        positions.append(
            {
                str(i): {
                    "logprob": value,
                    "rank": rank or None,
                    "decoded_token": output.pieces[i].decode(errors="replace"),
                }
                for i, value, rank in [(token.id, token.log_prob, token.rank), *ranked]
            }
        )
    return json.dumps(positions)


def decode(message: Message) -> Decoded:
    (row,) = read_rows({name: array[None] for name, array in message.tensors.items()}, INPUTS)
    extras = {n for n in _EXTRAS if row.pop(f"return_{n}", False) or n in message.named_outputs}
    settings = message.settings()
    if source := row.pop("sampling_parameters", b""):
        for name in settings:
            raise RequestError(name[:64], "must go inside sampling_parameters when that is sent")
        settings = json_object("sampling_parameters", source)
    defaults = {
        **_DEFAULTS,
        "exclude_input_in_output": row.get("stream", settings.get("stream") is True),
    }
    values = _settings(settings) | row | {"describe_tokens": "logprobs" in extras}
    requests, names = build([values], _ALIASES, defaults)

    def encode(grid: Grid) -> dict[str, Any]:
        (outputs,) = grid
        everything = {
            "finish_reason": [output.finish_reason or "None" for output in outputs],
            "logprobs": [_log_probs(output) for output in outputs if "logprobs" in extras],
            "cumulative_logprob": [output.cum_log_prob for output in outputs],
            "num_input_tokens": [outputs[0].num_input_tokens],
            "num_output_tokens": [len(output.tokens) for output in outputs],
        }
        return {"text_output": [out.text for out in outputs], **{n: everything[n] for n in extras}}

    return Decoded(requests, encode, names)


CONTRACT = Contract(INPUTS, OUTPUTS, decode, batched=False)
