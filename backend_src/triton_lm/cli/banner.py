"""The table of every model that a server has loaded, with its task and its address."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

from ..api.errors import SetupError
from ..api.loras import lora_names
from ..api.stamp import holds_engine
from ..api.tasks import task_of
from ..contracts import relay
from .health import call


class _Row(NamedTuple):
    name: str
    kind: str
    task: str
    address: str


def banner(server_url: str, configs: dict[str, Any]) -> str:
    rows = [_Row("MODEL", "KIND", "TASK", "ADDRESS")]
    for name in sorted(configs):
        rows += _rows(name, f"{server_url}/v2/models/{quote(name)}", configs[name])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _rows(name: str, url: str, config: dict[str, Any]) -> Iterator[_Row]:
    parameters = config.get("parameters", {})
    if holds_engine(parameters):
        task = _task(config)
        yield _Row(name, "engine", task, f"{url}/generate")
        for lora in _loras(url, parameters) if task == "generate" else ():
            yield _Row(lora, f"LoRA of {name}", task, f"{url}/generate with lora_name")
    elif "format_version" in parameters and "engine" in parameters:
        engine = parameters["engine"]["string_value"]
        yield _Row(name, f"forwards to {engine}", "generate", url)
    elif task := _task(config):
        yield _Row(name, "graph", task, url)
    else:
        yield _Row(name, config.get("backend") or config.get("platform", ""), "-", url)


def _task(config: dict[str, Any]) -> str:
    inputs = {tensor["name"] for tensor in config.get("input", ())}
    outputs = {tensor["name"] for tensor in config.get("output", ())}
    is_decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
    return task_of(inputs, outputs, is_decoupled) or ""


def _loras(url: str, parameters: dict[str, Any]) -> list[str]:
    """The engine may have others than config.pbtxt names."""
    with suppress(SetupError):
        reply = call(f"{url}/generate", {relay.PARAMETER: relay.DESCRIBE, "text_input": ""})
        return list(json.loads(reply["text_output"]))
    return lora_names(parameters)
