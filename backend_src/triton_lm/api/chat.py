"""The rules for a chat's inputs: its messages, its tools and its template's arguments."""

import json
import re
from typing import Any, Literal

from .errors import RequestError, brief
from .images import MAX_BODY_BYTES, image_part, text_size
from .rules import MAX_JSON_BYTES, check_limit, flag, json_object, many, parse_json, text

MAX_MESSAGES = 4096
MAX_CALLS = 4096  # in one message
MAX_TOOLS = 128
MAX_TOOL_BYTES = 512 << 10  # of all tools together, as JSON
MAX_TEMPLATE_KWARGS_BYTES = 1 << 20

Json = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_content = text(MAX_JSON_BYTES)
# A call's name is written between markup, so it must not hold any.
_FUNCTION_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_TOOL_FORM = '{"type": "function", "function": {"name": ...}}'


def as_json(name: str, value: Any, max_bytes: int) -> str:
    """A template may print any part of the value, and the relay must carry it."""
    try:
        written = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise RequestError(name, f"numbers must be finite, got {brief(value)}") from None
    return text(max_bytes)(name, written)


def _decoded(name: str, value: Any) -> Any:
    """Tensors carry JSON as text."""
    return parse_json(name, value) if isinstance(value, str | bytes) else value


def messages(name: str, value: Any) -> tuple[Json, ...]:
    """A content becomes one string, or if it has an image, a list of text parts and image parts."""
    if isinstance(value, str | bytes):
        check_limit(name, "has {} bytes of text", text_size(value), MAX_JSON_BYTES)
        value = parse_json(name, value, MAX_BODY_BYTES)
    checked = many(_message, MAX_MESSAGES)(name, value)
    if not checked:
        raise RequestError(name, "must hold at least one message")
    size = sum(len(_words(message["content"])) for message in checked)
    check_limit(name, "has {} characters of text", size, MAX_JSON_BYTES)
    return checked


def _message(name: str, value: Any) -> Json:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        raise RequestError(name, f"each needs a role and a content, got {brief(value)}")
    content = value.get("content")
    if content is None and value["role"] == "assistant":
        content = ""
    if isinstance(content, list):
        content = _parts(name, content)
    elif isinstance(content, str):
        content = _content(name, content)
    else:
        raise RequestError(name, f"each needs text as its content, got {brief(value)}")
    as_json(name, {**value, "content": ""}, MAX_JSON_BYTES)
    message = {**value, "content": content}
    calls = message.get("tool_calls")
    if not calls:  # many templates only test whether the key is there
        message.pop("tool_calls", None)
    elif not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise RequestError(name, f"tool_calls must be a list of objects, got {brief(calls)}")
    check_limit(name, "one has {} tool_calls", len(calls or ()), MAX_CALLS)
    return message


def _parts(name: str, given: list[Any]) -> str | list[Json]:
    parts = [_part(name, part) for part in given]
    return parts if any(part["type"] == "image" for part in parts) else _words(parts)


def _words(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _part(name: str, part: Any) -> Json:
    match part:
        case {"type": "text"}:
            return {"type": "text", "text": _content(name, part.get("text"))}
        case {"type": "image" | "image_url"}:
            return image_part(name, part)
    kind = part.get("type", part) if isinstance(part, dict) else part
    raise RequestError(name, f"only text and image parts are supported, got {brief(kind)}")


def tools(name: str, value: Any) -> tuple[Json, ...]:
    """Function tools in OpenAI's form. They reach the template as they came."""
    checked = many(_tool, MAX_TOOLS)(name, _decoded(name, value or ()))
    as_json(name, checked, MAX_TOOL_BYTES)
    names = [tool["function"]["name"] for tool in checked]
    for called in names:
        if names.count(called) > 1:
            raise RequestError(name, f"two functions are named {brief(called)}")
    return checked


def _tool(name: str, value: Any) -> Json:
    match value:
        case {"type": "function", "function": {"name": str(called), **rest}}:
            if not _FUNCTION_NAME.fullmatch(called):
                problem = "a function's name must be 1 to 128 letters, digits, '_', '.' and '-'"
                raise RequestError(name, f"{problem}, got {brief(called)}")
            if not isinstance(schema := rest.get("parameters"), dict | None):
                problem = f"the parameters of {called} must be a JSON Schema, got {brief(schema)}"
                raise RequestError(name, problem)
            if rest.get("strict") is not None:
                flag(name, rest["strict"])
            return dict(value)
        case {"type": str(kind)} if kind != "function":
            raise RequestError(name, f"only function tools are supported, got {brief(kind)}")
    raise RequestError(name, f"each must be {_TOOL_FORM}, got {brief(value)}")


def tool_choice(name: str, value: Any) -> str | Json:
    if isinstance(value, str | bytes):
        value = text(MAX_TOOL_BYTES)(name, value) or "auto"
        if value.lstrip().startswith("{"):
            value = parse_json(name, value)
    match value:
        case "auto" | "none" | "required":
            return str(value)
        case {"type": "function", "function": {"name": str()}}:
            return _named_function(name, value)
        case {"type": "allowed_tools"}:
            return {"type": "allowed_tools", "allowed_tools": _allowed_tools(name, value)}
    forms = f"auto, none, required or {_TOOL_FORM}, or of the type allowed_tools"
    raise RequestError(name, f"must be {forms}, got {brief(value)}")


def _named_function(name: str, value: Any) -> Json:
    match value:
        case {"type": "function", "function": {"name": str(called)}}:
            return {"type": "function", "function": {"name": called}}
    raise RequestError(name, f"each allowed tool must be {_TOOL_FORM}, got {brief(value)}")


def _allowed_tools(name: str, choice: Json) -> Json:
    match choice.get("allowed_tools"):
        case {"mode": "auto" | "required" as mode, "tools": allowed}:
            return {"mode": mode, "tools": list(many(_named_function, MAX_TOOLS)(name, allowed))}
    form = '"allowed_tools": {"mode": "auto" or "required", "tools": [...]}'
    raise RequestError(name, f"needs {form}, got {brief(choice)}")


def chosen_names(choice: Json) -> list[str]:
    """The functions in a checked `tool_choice`."""
    chosen = choice["allowed_tools"]["tools"] if choice["type"] == "allowed_tools" else [choice]
    return [tool["function"]["name"] for tool in chosen]


def template_kwargs(name: str, value: Any) -> Json:
    checked = json_object(name, {} if value in ("", b"") else value)
    as_json(name, checked, MAX_TEMPLATE_KWARGS_BYTES)
    return checked
