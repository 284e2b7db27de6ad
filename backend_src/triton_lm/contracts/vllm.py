"""The contract of Triton's vLLM backend. It has no batch axis."""

import json
from contextlib import suppress
from typing import Any

from ..api.errors import RequestError
from ..api.images import from_tensor
from ..api.output import Grid, Output
from ..api.request import UNSHAPED
from ..api.rules import flag, json_object, parse_json
from .base import Contract, Decoded, Message, TensorSpec, read_rows, table
from .translation import (
    GUIDE_FIELDS,
    OPENAI_ALIASES,
    build,
    read_structured_outputs,
    require_neutral,
)

OUTPUTS = (
    *table("STRING", "text_output finish_reason logprobs", (-1,)),
    TensorSpec("cumulative_logprob", "FP32", (-1,)),
    TensorSpec("num_input_tokens", "UINT32"),
    TensorSpec("num_output_tokens", "UINT32", (-1,)),
)
_EXTRAS = [tensor.name for tensor in OUTPUTS[1:]]
INPUTS = (
    *table("STRING", "text_input sampling_parameters"),
    TensorSpec("image", "STRING", (-1,)),  # each a file in base64
    *table("BOOL", "stream exclude_input_in_output"),
    *(TensorSpec(f"return_{name}", "BOOL") for name in _EXTRAS),
)
_ALIASES = {**OPENAI_ALIASES, "logprobs": "num_top_log_probs", "image": "images"}
_NEUTRAL = {
    "spaces_between_special_tokens": True,
    "detokenize": True,
    "include_stop_str_in_output": False,
    "return_hidden_states": False,
    **dict.fromkeys(["prompt_logprobs", "allowed_token_ids"]),
}
_GUIDES = ("guided_decoding", "structured_outputs")
_TEXTS = ("stop", "cache_salt", "lora_name")


def _settings(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The values, and the client's names for those that are derived."""
    values = {name: value for name, value in given.items() if value is not None}
    derived = {}
    for name, value in given.items():
        if isinstance(value, str) and name not in _TEXTS:  # numbers and flags may come as strings
            with suppress(RequestError):
                values[name] = parse_json(name, value.lower() if value.isalpha() else value)
    require_neutral(values, _NEUTRAL)
    if values.get("top_k") == -1:
        values["top_k"] = 0
    if flag("use_beam_search", values.pop("use_beam_search", False)):
        derived["beam_width"] = "best_of" if values.get("best_of") else "n"
        values["beam_width"] = values.pop("best_of", None) or values.get("n", 1)
    require_neutral(values, {"best_of": values.setdefault("n", 1)})
    for name in _GUIDES:
        if (guide := values.pop(name, None)) is not None:
            if other := derived.get("guided_decoding_guide"):
                raise RequestError(name, f"is another name for {other}; send one")
            values |= zip(
                GUIDE_FIELDS, read_structured_outputs(name, json_object(name, guide)), strict=True
            )
            derived |= dict.fromkeys(GUIDE_FIELDS, name)
    return values, derived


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
    if "image" in row:
        row["image"] = [*map(from_tensor, row["image"])]
    settings = message.settings()
    if source := row.pop("sampling_parameters", b""):
        for name in settings:
            raise RequestError(name[:64], "must go inside sampling_parameters when that is sent")
        settings = json_object("sampling_parameters", source)
    defaults = {
        **UNSHAPED,
        "max_tokens": 16,
        "exclude_input_in_output": row.get("stream", settings.get("stream") is True),
    }
    values, derived = _settings(settings)
    for name, value in row.items():
        if values.setdefault(name, value) != value:
            raise RequestError(name, "differs between its input and the parameters; send one")
    values["describe_tokens"] = "logprobs" in extras
    requests, names = build([values], _ALIASES, defaults, derived)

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
