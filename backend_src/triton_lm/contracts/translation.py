"""Builds requests from values in a client's names, and words errors in those names."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..api.errors import RequestError, brief
from ..api.images import MAX_BODY_BYTES, text_size
from ..api.request import MAX_PROMPT_BYTES, Request, check_call
from ..api.rules import check_limit, json_object, many, text

OPENAI_ALIASES = {
    "stop": "stop_words",
    "n": "num_return_sequences",
    "max_completion_tokens": "max_tokens",
    "top_logprobs": "num_top_log_probs",
}
GUIDE_FIELDS = ("guided_decoding_guide_type", "guided_decoding_guide")


class Ask(NamedTuple):
    requests: list[Request]
    names: dict[str, str]  # Request field -> the client's name


def read_structured_outputs(name: str, options: dict[str, Any]) -> tuple[str, Any]:
    """vLLM's form of a guide, as the guide's type and text."""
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


def require_neutral(values: dict[str, Any], neutral: Mapping[str, Any]) -> None:
    """Remove inputs that we lack if they have their neutral value, and refuse them otherwise."""
    for name, off in neutral.items():
        if (value := values.pop(name, None)) not in (None, off):
            remedy = "leave it out" + ("" if off is None else f" or send {json.dumps(off)}")
            raise RequestError(name[:64], f"is not supported; {remedy}, got {brief(value)}")


def _size(value: Any) -> int:
    items = value if isinstance(value, list) else [value]
    return sum(len(item) for item in items if isinstance(item, str | bytes))


def _text_size(field: str, value: Any) -> int:
    """Without the images, which have limits of their own."""
    if field == "messages" and isinstance(value, str | bytes):
        return text_size(value)
    return 0 if field == "images" else _size(value)


def build(
    rows: list[dict[str, Any]],
    aliases: Mapping[str, str],
    defaults: Mapping[str, Any] | None = None,
    derived: Mapping[str, str] | None = None,
) -> Ask:
    """Requests from rows in a client's names.

    `derived` has the client's names for fields that the caller has worked out itself.
    """
    names: dict[str, str] = {}
    requests = []
    text_bytes = 0  # a value that rows share counts for each
    all_bytes = 0
    try:
        for row in rows:
            values: dict[str, Any] = {}
            for name, value in row.items():
                if name == "stop" and isinstance(value, str):  # OpenAI's may be one string
                    value = [value]
                target = aliases.get(name, name)
                if values.setdefault(target, value) is not value and values[target] != value:
                    raise RequestError(name, f"contradicts {names.pop(target)}; send one of them")
                names[target] = name
                text_bytes += _text_size(target, value)
                check_limit(name, "brings the text to {} bytes", text_bytes, MAX_PROMPT_BYTES)
                all_bytes += _size(value)
                check_limit(name, "brings the call to {} bytes", all_bytes, MAX_BODY_BYTES)
            requests.append(Request.of({**(defaults or {}), **values}, also_known=aliases))
        if "messages" in names:
            names.setdefault("images", names["messages"])  # they can only have come in those
        check_call(requests)
    except RequestError as error:
        raise error.renamed({**names, **(derived or {})}) from None
    return Ask(requests, {**names, **(derived or {})})
