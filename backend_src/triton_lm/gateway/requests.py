"""Reads OpenAI request bodies as our requests."""

import json
from dataclasses import dataclass
from typing import Any

from ..api.errors import RequestError, brief, suggest
from ..api.request import MAX_ROWS, MAX_TOP, Request, Sampling
from ..api.rules import flag, integer, json_object
from ..contracts.translation import OPENAI_ALIASES, build, require_neutral, settle_openai_forms

_SAME = {  # OpenAI's names, and ours for what it lacks
    *Sampling._fields,
    *("max_tokens", "seed", "presence_penalty", "frequency_penalty", "logit_bias", "stream"),
    *("repetition_penalty", "min_tokens", "ignore_eos", "stop_token_ids", "bad_words"),
    *("beam_width", "length_penalty", "cache_salt", "timeout_seconds"),
}
_LACKING = {  # with the value that asks for nothing
    "tools": [],
    "functions": [],
    "tool_choice": "none",
    "function_call": "none",
    "modalities": ["text"],
    "store": False,
    **dict.fromkeys(["audio", "prediction", "reasoning_effort", "verbosity", "web_search_options"]),
}
# Labels for OpenAI's own bookkeeping, which ask nothing of a model.
_LABELS = (
    "user",
    "metadata",
    "safety_identifier",
    "prompt_cache_key",
    "service_tier",
    "parallel_tool_calls",
)
_OWN = {
    False: {"prompt", "suffix", "echo"},
    True: {"messages", "top_logprobs", "max_completion_tokens"},
}
_COMMON = {"model", "stop", "n", "logprobs", "best_of", "stream_options", "response_format"}
_NAMES = {
    "text_input": "prompt",
    "input_ids": "prompt",
    "return_prompt_log_probs": "echo",
    "guided_decoding_guide": "response_format",
    "guided_decoding_guide_type": "response_format",
}


@dataclass(frozen=True)
class Ask:
    requests: list[Request]
    names: dict[str, str]  # Request field -> the body's key
    chat: bool
    include_usage: bool


def translate(body: dict[str, Any], chat: bool) -> Ask:
    values = {name: value for name, value in body.items() if value is not None}
    require_neutral(values, _LACKING)
    for name in ("model", *_LABELS):
        values.pop(name, None)
    known = _SAME | _COMMON | _OWN[chat]
    for name in values.keys() - known:
        raise RequestError(name[:64], f"is not a parameter of this route; {suggest(name, known)}")
    settle_openai_forms(values)
    if values.get("top_p") == 0:  # to OpenAI the smallest nucleus; to us, off
        values["top_k"] = 1
    if type(values.get("seed")) is int and -(2**63) <= values["seed"] < 0:
        values["seed"] += 2**64  # OpenAI's seeds are signed
    options = dict(json_object("stream_options", values.pop("stream_options", {})))
    usage = flag("stream_options.include_usage", options.pop("include_usage", None) or False)
    others = {f"stream_options.{name}": value for name, value in options.items()}
    require_neutral(others, dict.fromkeys(others, False))
    values |= _guide(values.pop("response_format", {"type": "text"}))
    rows = _chat_rows(values) if chat else _completion_rows(values)
    requests, names = build(rows, OPENAI_ALIASES, derived=_NAMES)
    return Ask(requests, names, chat, usage)


def _guide(form: Any) -> dict[str, str]:
    given = {k: v for k, v in form.items() if v is not None} if isinstance(form, dict) else form
    match given:
        case {"type": "text", **rest} if not rest:
            return {}
        case {"type": "json_object", **rest} if not rest:
            return {"guided_decoding_guide_type": "json"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}, **rest} if not rest:
            return {
                "guided_decoding_guide_type": "json_schema",
                "guided_decoding_guide": json.dumps(schema),
            }
    raise RequestError(
        "response_format",
        'must be {"type": "text"}, {"type": "json_object"} or '
        f'{{"type": "json_schema", "json_schema": {{"schema": ...}}}}, got {brief(form)}',
    )


def _chat_rows(values: dict[str, Any]) -> list[dict[str, Any]]:
    if "messages" not in values:
        raise RequestError("messages", "is required")
    scored = flag("logprobs", values.pop("logprobs", False))
    if values.get("top_logprobs") and not scored:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    return [values | {"describe_tokens": scored}]


def _completion_rows(values: dict[str, Any]) -> list[dict[str, Any]]:
    prompt, echo = values.pop("prompt", None), flag("echo", values.pop("echo", False))
    if prompt in (None, []):
        raise RequestError("prompt", "is required")
    several = isinstance(prompt, list) and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    if len(prompts) > MAX_ROWS:
        raise RequestError("prompt", f"has {len(prompts)} prompts; the limit is {MAX_ROWS}")
    shared = {"max_tokens": 16, **values, "exclude_input_in_output": not echo}
    if "logprobs" in shared:
        shared["num_top_log_probs"] = integer(0, MAX_TOP)("logprobs", shared.pop("logprobs"))
        shared |= {"describe_tokens": True, "return_prompt_log_probs": echo}
    return [shared | {"input_ids" if isinstance(p, list) else "text_input": p} for p in prompts]
