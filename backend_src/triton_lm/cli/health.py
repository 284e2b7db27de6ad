"""Asks a running server over HTTP what it serves, and whether its engines work."""

import json
import os
import ssl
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
# For the gateway that `serve` itself runs. Its certificate seldom names the address that it is on.
_UNVERIFIED = urllib.request.build_opener(
    urllib.request.ProxyHandler({}),
    urllib.request.HTTPSHandler(context=ssl._create_unverified_context()),
)
_URL_FILE = "TRITON_LM_URL_FILE"  # a container's health check cannot see the flags of `serve`


def announce(url: str, gateway_url: str) -> None:
    """`gateway_url` is "" if no gateway runs."""
    if file := os.environ.get(_URL_FILE):
        try:
            Path(file).write_text(f"{url}\n{gateway_url}", "utf-8")
        except OSError as error:
            raise SetupError(
                f"cannot write {file!r} ({error.strerror}); check {_URL_FILE}"
            ) from None


def announced_urls() -> tuple[str, str]:
    """Triton's address and the gateway's, as `serve` has announced them, or ""."""
    file = Path(os.environ.get(_URL_FILE, ""))
    text = file.read_text("utf-8") if file.is_file() else ""
    url, _, gateway_url = text.partition("\n")
    return url, gateway_url


def call(
    url: str, body: Any = None, timeout: float = 10, key: str = "", verify: bool = True
) -> Any:
    opener = _DIRECT if verify else _UNVERIFIED
    data = None if body is None else json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        with opener.open(urllib.request.Request(url, data, headers), timeout=timeout) as response:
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


def is_changing(index: list[Any]) -> bool:
    return any(model.get("state") in ("LOADING", "UNLOADING") for model in index)


def _require_ready(url: str) -> None:
    """Triton is not ready while any model loads or unloads, yet it serves the others.

    A probe that failed then would restart the server in the middle of a long load.
    """
    if is_ready(url):
        return
    index = call(f"{url}/v2/repository/index", {})
    # Nor is it after a version has failed to load, even once that version is removed.
    failed = {model["name"] for model in index if model.get("reason", "unloaded") != "unloaded"}
    serving = {model["name"] for model in index if model.get("state") == "READY"}
    if not (is_changing(index) or (failed and failed <= serving)):
        call(f"{url}/v2/health/ready")


def loaded_configs(url: str) -> dict[str, Any]:
    """By the model's name, once each, however many versions are loaded."""
    index = call(f"{url}/v2/repository/index", {"ready": True})
    names = dict.fromkeys(model["name"] for model in index)
    return {name: call(f"{url}/v2/models/{quote(name)}/config") for name in names}


def engines(configs: dict[str, Any]) -> list[str]:
    return [name for name, config in configs.items() if holds_engine(config.get("parameters", ()))]


def _forwards_to(config: Any, engine_names: list[str]) -> bool:
    parameters = config.get("parameters", {})
    engine = parameters.get("engine", {}).get("string_value")
    return "format_version" in parameters and engine in engine_names


def _check_model(url: str, name: str, config: Any, version: str = "") -> None:
    # Triton refuses a request with no input, and the contracts have none in common.
    first = config["input"][0]
    blank = "" if first["data_type"] == "TYPE_STRING" else 0
    body = {relay.PARAMETER: relay.HEALTH, first["name"]: blank}
    route = f"{quote(name)}/versions/{version}" if version else quote(name)
    call(f"{url}/v2/models/{route}/generate", body)


def check_engines(url: str, gateway_url: str | None = None) -> list[str]:
    """Raise unless the server, its engines and its gateway can serve. It waits in no queue.

    The gateway is by default the one that `serve` has announced for this server.
    """
    _require_ready(url)
    configs = loaded_configs(url)
    names = engines(configs)
    if not names:
        raise SetupError(f"{url} has no triton-lm engine loaded")
    # A forwarding model whose engine the user has unloaded is no fault.
    forwarders = [name for name, config in configs.items() if _forwards_to(config, names)]
    for model in call(f"{url}/v2/repository/index", {"ready": True}):
        if model["name"] in names:
            _check_model(url, model["name"], configs[model["name"]], model["version"])
    for name in forwarders:
        _check_model(url, name, configs[name])
    announced_url, announced_gateway = announced_urls()
    if not gateway_url and url == announced_url:
        gateway_url = announced_gateway
    if gateway_url:
        call(f"{gateway_url}/health", verify=gateway_url != announced_gateway)
    return names
