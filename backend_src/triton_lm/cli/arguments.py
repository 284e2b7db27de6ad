"""The commands' arguments, and their help."""

import argparse
import re
from dataclasses import Field, fields
from functools import partial
from pathlib import Path
from typing import Any

from ..api.settings import Settings, parse_size
from ..contracts import FAMILIES
from . import health
from .flags import AddLora, LastWins, Once, Switch
from .process import Address
from .tls import add_tls_flags
from .triton_flags import SERVICES

SETTINGS = [setting for setting in fields(Settings) if setting.name != "checkpoint"]
STAMP_FLAGS = ["name", "clients", "no_streaming", "bundle", "verify"]
_SIZING_SETTINGS = {  # those that change what `fit` prints
    *("revision", "task", "trust_remote_code", "text_only", "precision", "device_map"),
    *("max_memory", "tensor_parallel", "kv_cache_memory", "max_model_len", "max_batch_tokens"),
    *("max_sequences", "prefix_cache", "speculative_tokens"),
    *("lora_folder", "lora_slots", "max_lora_rank", "lora_targets"),
}


def _add_value(parser: Any, flag: str, metavar: str, text: str, **options: Any) -> None:
    """An argument that takes a value. `parser` may be a group."""
    if options.get("default"):
        text += " (default: %(default)s)"
    parser.add_argument(flag, metavar=metavar, help=text, **options)


def _add_stamp_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("stamping")
    text = "the model's name (default: the checkpoint's last part in lower case)"
    _add_value(group, "--name", "NAME", text)
    text = f"add the models that these clients expect: {', '.join(FAMILIES)}"
    _add_value(group, "--clients", "A,B", text)
    for flag, text in (
        ("--no-streaming", "stamp one non-decoupled model instead of NAME and NAME-unary"),
        ("--bundle", "copy the weights into the model directory, to load with no network"),
        ("--verify", "compare with plain transformers first, and stamp nothing if they differ"),
    ):
        group.add_argument(flag, action="store_true", default=None, help=text)
    _add_settings(parser, SETTINGS)


def _add_settings(parser: argparse.ArgumentParser, settings: list[Field[Any]]) -> None:
    group = parser.add_argument_group("settings, each a parameter in config.pbtxt")
    for setting in settings:  # a flag that is not given is None, and Settings has its default
        flag = f"--{setting.name.replace('_', '-')}"
        default = setting.default
        text = setting.metadata["help"]
        if setting.name == "lora":
            _add_value(group, flag, "NAME=PATH_OR_HUB_ID", f"{text}; repeatable", action=AddLora)
        elif default is True:
            group.add_argument(flag, action=Switch, help=f"{text} (default: on)")
        elif default is False:
            group.add_argument(flag, action="store_true", default=None, help=text)
        else:
            text += f" (default: {default})" if default and setting.name != "task" else ""
            metavar = "N" if isinstance(default, int) else "X"
            _add_value(group, flag, metavar, text, type=type(default))


def _add_gateway_flags(parser: argparse.ArgumentParser) -> None:
    text = "the web origins whose pages may call the gateway, or * for any (default: none)"
    _add_value(parser, "--cors-origins", "A,B", text, type=_origins, default="")
    text = "ask clients for a key from this file, which has a name and a key on each line"
    _add_value(parser, "--api-keys", "FILE", text, type=Path)
    add_tls_flags(parser)


def _add_model(parser: argparse.ArgumentParser, version_help: str, required: bool = False) -> None:
    """For a command that works on one version of a stamped model."""
    _add_value(parser, "model_dir", "MODEL_DIR", "such as model_repository/gpt2", type=Path)
    _add_value(parser, "--version", "N", version_help, type=_version, required=required)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="triton-lm",
        description="Serve Hugging Face language models on Triton Inference Server.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.register("action", None, Once)  # for every argument that names no other action
        return sub

    sub = command("build", "Stamp model directories for checkpoints.")
    _add_value(sub, "checkpoints", "CHECKPOINT", "a hub id or a folder", nargs="+")
    text = "the repository to stamp into"
    _add_value(sub, "--output", "DIR", text, type=Path, default="model_repository")
    text = "add or replace this version, and keep the others"
    _add_value(sub, "--version", "N", text, type=_version)
    text = "stamp nothing unless the model fits GPUs of these sizes, as in 24GiB or 24GiB,24GiB"
    _add_value(sub, "--gpu-memory", "SIZES", text, type=_sizes)
    _add_stamp_flags(sub)

    sub = command("fit", "Print the memory that a checkpoint needs, from its config alone.")
    _add_value(sub, "checkpoint", "CHECKPOINT", "a hub id or a folder")
    text = "the size of each GPU, as in 24GiB or 24GiB,24GiB (default: this machine as it is now)"
    _add_value(sub, "--gpu-memory", "SIZES", text, type=_sizes)
    _add_settings(sub, [setting for setting in SETTINGS if setting.name in _SIZING_SETTINGS])

    sub = command("upgrade", "Put this release's runtime into every stamp, and keep all else.")
    _add_value(sub, "repository", "REPOSITORY", "such as model_repository", type=Path)

    sub = command("remove", "Delete one version of a model and of its forwarding models.")
    _add_model(sub, "the version to delete", required=True)

    sub = command("serve", "Run Triton on checkpoints or on a stamped repository.")
    sub.epilog = "Arguments after -- go to tritonserver."
    _add_value(sub, "checkpoints", "CHECKPOINT", "a hub id or a folder", nargs="*")
    _add_value(sub, "--model-repository", "DIR", "serve what is stamped here", type=Path)
    _add_value(sub, "--host", "HOST", "where to listen", action=LastWins, default=Address.host)
    for service in SERVICES:
        text = f"Triton's {service} port"
        _add_value(sub, f"--{service}-port", "N", text, type=_port, default=Address().port(service))
    text = "also run the OpenAI gateway, on this port"
    _add_value(sub, "--openai-port", "N", text, type=_port, action=LastWins)
    _add_gateway_flags(sub)
    _add_stamp_flags(sub)

    sub = command("batch", "Answer a file in OpenAI's batch format, without a server.")
    sub.epilog = "Run it again to go on where it stopped. It exits with 3 if any line has an error."
    _add_value(sub, "checkpoint", "CHECKPOINT", "a hub id or a folder")
    _add_value(sub, "--input", "FILE", "a request on each line", type=Path, required=True)
    _add_value(sub, "--output", "FILE", "gets a line for each request", type=Path, required=True)
    _add_value(sub, "--name", "NAME", "the model's name in the requests (default: as in build)")
    _add_settings(sub, SETTINGS)

    sub = command("join", "Run some ranks of a model that Triton loads on another machine.")
    sub.epilog = "MODEL_DIR is a copy of the model's directory."
    _add_model(sub, "the version whose ranks these are (default: the newest)")
    _add_value(sub, "--ranks", "A,B", "their numbers, one for each GPU", type=_ranks, required=True)

    sub = command("verify", "Compare a stamped model with plain transformers at full precision.")
    _add_model(sub, "the version to compare (default: the newest)")
    _add_value(sub, "--original", "CHECKPOINT", "the unquantized one: report what quantizing cost")

    sub = command("gateway", "Run an OpenAI-compatible endpoint in front of Triton.")
    sub.epilog = "Set TRITON_LM_API_KEY to require one key from all clients."
    _add_value(sub, "--triton", "HOST:PORT", "Triton's gRPC address", default="127.0.0.1:8001")
    _add_value(sub, "--host", "HOST", "where to listen", default=Address.host)
    _add_value(sub, "--port", "N", "the port to listen on", type=_port, default=8080)
    _add_gateway_flags(sub)

    sub = command("health", "Exit with 0 only if a server and all its engines can serve.")
    url = health.announced_urls()[0] or Address().url
    _add_value(sub, "--url", "URL", "Triton's HTTP address", type=_url, default=url)
    _add_value(sub, "--gateway", "URL", "also check the gateway there", type=_url)
    return parser


def _from_1_to(most: int, value: str) -> int:
    if not (value.isdecimal() and 1 <= int(value) <= most):
        raise argparse.ArgumentTypeError(f"must be from 1 to {most}, got {value!r}")
    return int(value)


_port = partial(_from_1_to, 65535)
_version = partial(_from_1_to, 2**63 - 1)  # Triton reads it into an int64


class _Sizes(list[int]):
    """In bytes. An error shows them as they were typed."""

    def __init__(self, typed: str) -> None:
        super().__init__(map(parse_size, typed.split(",")))
        self._typed = typed

    def __str__(self) -> str:
        return self._typed


def _sizes(value: str) -> list[int]:
    try:
        return _Sizes(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"each must be {error}, got {value!r}") from None


def _ranks(value: str) -> str:
    if not all(rank.strip().isdecimal() for rank in value.split(",")):
        raise argparse.ArgumentTypeError(f"must be numbers such as 2,3, got {value!r}")
    return value


def _origins(value: str) -> str:
    origins = [part.strip().rstrip("/").lower() for part in value.split(",") if part.strip()]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            problem = f"each must be * or such as https://example.com:3000, got {origin!r}"
            raise argparse.ArgumentTypeError(problem)
    return " ".join(origins)


def _url(value: str) -> str:
    if not value.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"must start with http:// or https://, got {value!r}")
    return value.rstrip("/")
