"""Writes a request as the tensors that a graph takes, and refuses what it has no input for."""

import json
from collections.abc import Collection
from typing import Any

from ...api.errors import RequestError
from ...api.request import Request
from ...contracts import native
from ...contracts.base import Arrays
from ..signature import Signature

_FIELDS = {t.name: native.ALIASES.get(t.name, t.name) for t in native.INPUTS}  # by input
_JSON = {"messages", "tools", "tool_choice", "logit_bias", "chat_template_kwargs"}
# The gateway sets these itself, or meets them without the graph's help.
_OURS = {"inherits", "fill_context", "clip_max_tokens", "stream_calls", "describe_tokens", "stream"}
_NEEDS_OUTPUTS = {
    "describe_tokens": ("output_ids", "output_log_probs"),
    "num_top_log_probs": ("top_ids", "top_log_probs"),
    "tools": ("tool_calls",),
}
_FALLBACKS: dict[str, Any] = {  # for a required input that the client has left unset
    "max_tokens": 256,
    "num_return_sequences": 1,
    "logit_bias": {},
    "chat_template_kwargs": {},
    **dict.fromkeys(("stop_words", "bad_words", "images"), ("",)),  # an empty entry is padding
}


def write_inputs(
    graph: Signature, request: Request, named: Collection[str], unasked: Collection[str]
) -> Arrays:
    """`named` are the fields that the route has set, and `unasked` those it set by itself."""
    changed = request.changed()
    del changed[request.prompt_field]
    _refuse_the_rest(graph, request, [field for field in changed if field not in unasked])
    values = {field: vars(request).get(field) for field in (*named, *changed)}
    values.pop(request.prompt_field, None)
    values |= _prompt(graph, request) | {
        "stream": request.stream and graph.decoupled,
        "exclude_input_in_output": request.exclude_input_in_output,
        "return_log_probs": request.describe_tokens,
        "return_num_input_tokens": True,
        "return_num_output_tokens": True,
    }
    tensors = {}
    for name, declared in graph.inputs.items():
        field = _FIELDS.get(name, "")
        value = values.get(field)
        if declared.optional and name != field and field in graph.inputs:
            continue  # a second name for the same input
        if value in (None, "", ()) and field not in ("text_input", "input_ids"):
            value = None if declared.optional else _fallback(request, name)
        if value is not None:
            tensors[name] = graph.tensor(name, _entries(field, value))
        elif not declared.optional:
            raise RequestError(field, "is required by this model")
    return tensors


def _refuse_the_rest(graph: Signature, request: Request, asked: list[str]) -> None:
    if request.tokenize_only or request.infill:
        raise RequestError("model", "is a graph, and this route needs a language model itself")
    if request.return_prompt_log_probs:
        raise RequestError("return_prompt_log_probs", "a graph does not give its prompt's tokens")
    taken = {_FIELDS.get(name) for name in graph.inputs} | _OURS
    for field in asked:
        if field not in taken and (field, getattr(request, field)) != ("num_return_sequences", 1):
            raise RequestError(field, f"is not supported by this model, which has no input {field}")
        for name in _NEEDS_OUTPUTS.get(field, ()):
            if name not in graph.outputs:
                problem = f"is not supported by this model, which has no output {name}"
                raise RequestError(field, problem)


def _prompt(graph: Signature, request: Request) -> dict[str, Any]:
    """A text and a chat of one user's message stand in for each other."""
    field = request.prompt_field
    if field == "input_ids":
        if field not in graph.inputs:
            raise RequestError(field, "must be text for this model, which has no input input_ids")
        return {field: request.input_ids, "input_lengths": len(request.input_ids or ())}
    if field in graph.inputs:
        return {field: getattr(request, field)}
    match request.messages:
        case None:
            return {"messages": [{"role": "user", "content": request.text_input}]}
        case [{"role": "user", "content": str(text)}]:
            return {"text_input": text}
        case [{"role": "user", "content": parts}]:
            return {"text_input": "".join(part.get("text", "") for part in parts)}
    problem = "must be one message, of the user's: this model takes text_input and no messages"
    raise RequestError(field, problem)


def _fallback(request: Request, name: str) -> Any:
    """The value that asks for nothing, or None if each value asks for something."""
    if name not in _FIELDS:
        raise RequestError("model", f"requires the input {name}, which the gateway cannot give")
    return _FALLBACKS.get(_FIELDS[name], vars(request).get(_FIELDS[name]))


def _entries(field: str, value: Any) -> list[Any]:
    if field in _JSON and not isinstance(value, str):
        return [json.dumps(value, ensure_ascii=False)]
    return list(value) if isinstance(value, tuple) else [value]
