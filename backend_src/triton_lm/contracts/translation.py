"""Builds requests from values in a client's names, and words errors in those names."""

import json
from collections.abc import Mapping
from typing import Any

from ..api.errors import RequestError, brief
from ..api.request import MAX_PROMPT_BYTES, Request, check_call

OPENAI_ALIASES = {
    "stop": "stop_words",
    "n": "num_return_sequences",
    "max_completion_tokens": "max_tokens",
    "top_logprobs": "num_top_log_probs",
}


def settle_openai_forms(values: dict[str, Any]) -> None:
    """`stop` may be one string, and `best_of` may repeat `n`."""
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    require_neutral(values, {"best_of": values.setdefault("n", 1)})


def require_neutral(values: dict[str, Any], neutral: Mapping[str, Any]) -> None:
    """Remove inputs that we lack if they have their neutral value, and refuse them otherwise."""
    for name, off in neutral.items():
        if (value := values.pop(name, None)) not in (None, off):
            remedy = "leave it out" + ("" if off is None else f" or send {json.dumps(off)}")
            raise RequestError(name[:64], f"is not supported; {remedy}, got {brief(value)}")


def _text_size(value: Any) -> int:
    items = value if isinstance(value, list) else [value]
    return sum(len(item) for item in items if isinstance(item, str | bytes))


def build(
    rows: list[dict[str, Any]],
    aliases: Mapping[str, str],
    defaults: Mapping[str, Any] | None = None,
    derived: Mapping[str, str] | None = None,
) -> tuple[list[Request], dict[str, str]]:
    """Requests from rows in a client's names, and those names by Request field.

    `derived` has the client's names for fields that the caller has worked out itself.
    """
    names: dict[str, str] = {}
    requests = []
    size = 0  # a value that rows share counts for each
    try:
        for row in rows:
            values: dict[str, Any] = {}
            for name, value in row.items():
                target = aliases.get(name, name)
                if values.setdefault(target, value) is not value and values[target] != value:
                    raise RequestError(name, f"contradicts {names.pop(target)}; send one of them")
                names[target] = name
                if (size := size + _text_size(value)) > MAX_PROMPT_BYTES:
                    problem = f"brings the text to {size} bytes; the limit is {MAX_PROMPT_BYTES}"
                    raise RequestError(name, problem)
            requests.append(Request.of({**(defaults or {}), **values}, also_known=aliases))
        check_call(requests)
    except RequestError as error:
        raise error.renamed({**names, **(derived or {})}) from None
    return requests, {**names, **(derived or {})}
