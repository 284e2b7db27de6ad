"""Asks a running server over HTTP what it serves, and whether its engines work."""

import json
import os
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..api.errors import SetupError
from ..api.stamp import holds_engine
from ..contracts import relay

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_URL_FILE = "TRITON_LM_URL_FILE"  # a container's health check cannot see the flags of `serve`


def announce(url: str) -> None:
    if file := os.environ.get(_URL_FILE):
        try:
            Path(file).write_text(url, "utf-8")
        except OSError as error:
            raise SetupError(
                f"cannot write {file!r} ({error.strerror}); check {_URL_FILE}"
            ) from None


def announced_url() -> str:
    """The address that `serve` has announced, or ""."""
    file = Path(os.environ.get(_URL_FILE, ""))
    return file.read_text("utf-8") if file.is_file() else ""


def call(url: str, body: Any = None, timeout: float = 10) -> Any:
    data = None if body is None else json.dumps(body).encode()
    try:
        with _DIRECT.open(url, data, timeout) as response:
            return json.loads(response.read() or "null")
    except urllib.error.HTTPError as error:
        raise SetupError(
            f"{url} answered {error.code}: {error.read().decode(errors='replace')}"
        ) from None
    except (OSError, ValueError, HTTPException) as error:
        raise SetupError(f"{url} did not answer: {error}") from None


def is_ready(url: str) -> bool:
    try:
        call(f"{url}/v2/health/ready")
    except SetupError:
        return False
    return True


def engines(url: str) -> list[str]:
    """The loaded models that hold an engine, once each, however many versions are loaded."""
    index = call(f"{url}/v2/repository/index", {"ready": True})
    names = dict.fromkeys(model["name"] for model in index)
    configs = {name: call(f"{url}/v2/models/{quote(name)}/config") for name in names}
    return [name for name, config in configs.items() if holds_engine(config.get("parameters", ()))]


def check_engines(url: str) -> list[str]:
    """Raise unless the server and all its engines can serve. It does not wait in their queues."""
    call(f"{url}/v2/health/ready")
    if not (names := engines(url)):
        raise SetupError(f"{url} has no triton-lm engine loaded")
    for name in names:
        call(
            f"{url}/v2/models/{quote(name)}/generate",
            {relay.PARAMETER: relay.HEALTH, "text_input": ""},
        )
    return names
