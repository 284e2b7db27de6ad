"""The commands' arguments, and their help."""

import argparse
import re
from dataclasses import fields
from pathlib import Path

from ..api.settings import Settings
from ..contracts import FAMILIES
from . import health
from .flags import AddLora, LastWins, Once, Switch
from .process import Address
from .tls import add_tls_flags
from .triton_flags import SERVICES

SETTINGS = [setting for setting in fields(Settings) if setting.name != "checkpoint"]
STAMP_FLAGS = ["name", "clients", "no_streaming", "bundle", "verify"]


def _add_stamp_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("stamping")
    group.add_argument(
        "--name", help="the model's name (default: the checkpoint's last part in lower case)"
    )
    group.add_argument(
        "--clients",
        metavar="A,B",
        help=f"add the models that these clients expect: {', '.join(FAMILIES)}",
    )
    for flag, text in (
        ("--no-streaming", "stamp one non-decoupled model instead of NAME and NAME-unary"),
        ("--bundle", "copy the weights into the model directory, to load with no network"),
        ("--verify", "compare with plain transformers first, and stamp nothing if they differ"),
    ):
        group.add_argument(flag, action="store_true", default=None, help=text)
    group = parser.add_argument_group("settings, each a parameter in config.pbtxt")
    for setting in SETTINGS:
        flag, default, text = (
            f"--{setting.name.replace('_', '-')}",
            setting.default,
            setting.metadata["help"],
        )
        if setting.name == "lora":
            group.add_argument(
                flag, action=AddLora, metavar="NAME=PATH_OR_HUB_ID", help=f"{text}; repeatable"
            )
        elif isinstance(default, bool):
            action = Switch if default else "store_true"
            group.add_argument(
                flag, action=action, default=None, help=text + " (default: on)" * default
            )
        else:
            number = isinstance(default, int)
            text += f" (default: {default})" if default else ""
            group.add_argument(flag, type=type(default), metavar="N" if number else "X", help=text)


def _add_cors_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cors-origins",
        type=_origins,
        default="",
        metavar="A,B",
        help="the web origins whose pages may call the gateway, or * for any (default: none)",
    )


def _add_version_flag(parser: argparse.ArgumentParser, text: str, required: bool = False) -> None:
    parser.add_argument("--version", type=_version, required=required, metavar="N", help=text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="triton-lm",
        description="Serve Hugging Face language models on Triton Inference Server.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, epilog: str | None = None) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=text, description=text, epilog=epilog, allow_abbrev=False
        )
        sub.register("action", None, Once)  # for every argument that names no other action
        return sub

    sub = command("build", "Stamp model directories for checkpoints.")
    sub.add_argument("checkpoints", nargs="+", metavar="CHECKPOINT", help="a hub id or a folder")
    sub.add_argument(
        "--output",
        type=Path,
        default="model_repository",
        metavar="DIR",
        help="the repository to stamp into (default: %(default)s)",
    )
    _add_version_flag(sub, "add or replace this version, and keep the others")
    _add_stamp_flags(sub)

    sub = command("remove", "Delete one version of a model and of its forwarding models.")
    sub.add_argument(
        "model_dir", type=Path, metavar="MODEL_DIR", help="such as model_repository/gpt2"
    )
    _add_version_flag(sub, "the version to delete", required=True)

    sub = command(
        "serve",
        "Run Triton on checkpoints or on a stamped repository.",
        "Arguments after -- go to tritonserver.",
    )
    sub.add_argument("checkpoints", nargs="*", metavar="CHECKPOINT", help="a hub id or a folder")
    sub.add_argument(
        "--model-repository", type=Path, metavar="DIR", help="serve what is stamped here"
    )
    sub.add_argument(
        "--host",
        action=LastWins,
        default=Address.host,
        help="the address to listen on (default: %(default)s)",
    )
    for service in SERVICES:
        port = getattr(Address, f"{service}_port")
        sub.add_argument(
            f"--{service}-port",
            type=_port,
            default=port,
            metavar="N",
            help=f"Triton's {service} port (default: %(default)s)",
        )
    sub.add_argument(
        "--openai-port",
        action=LastWins,
        type=_port,
        metavar="N",
        help="also run the OpenAI gateway, on this port",
    )
    _add_cors_flag(sub)
    add_tls_flags(sub)
    _add_stamp_flags(sub)

    sub = command("join", "Run some ranks of a model that Triton loads on another machine.")
    sub.add_argument("model_dir", type=Path, metavar="MODEL_DIR", help="a copy of its directory")
    sub.add_argument(
        "--ranks", type=_ranks, required=True, metavar="A,B", help="their numbers, one for each GPU"
    )
    _add_version_flag(sub, "the version whose ranks these are (default: the newest)")

    sub = command("verify", "Compare a stamped model with plain transformers at full precision.")
    sub.add_argument(
        "model_dir", type=Path, metavar="MODEL_DIR", help="such as model_repository/gpt2"
    )
    _add_version_flag(sub, "the version to compare (default: the newest)")

    sub = command(
        "gateway",
        "Run an OpenAI-compatible endpoint in front of Triton.",
        "Set TRITON_LM_API_KEY to require that key from clients.",
    )
    sub.add_argument(
        "--triton",
        default="127.0.0.1:8001",
        metavar="HOST:PORT",
        help="Triton's gRPC address (default: %(default)s)",
    )
    sub.add_argument(
        "--host", default=Address.host, help="the address to listen on (default: %(default)s)"
    )
    sub.add_argument(
        "--port",
        type=_port,
        default=8080,
        metavar="N",
        help="the port to listen on (default: %(default)s)",
    )
    _add_cors_flag(sub)
    add_tls_flags(sub)

    sub = command("health", "Exit with 0 only if a server and all its engines can serve.")
    sub.add_argument(
        "--url",
        type=_url,
        default=health.announced_url() or Address().url,
        help="Triton's HTTP address (default: %(default)s)",
    )
    sub.add_argument("--gateway", type=_url, metavar="URL", help="also check the gateway there")
    return parser


def _port(value: str) -> int:
    if not (value.isdecimal() and 0 < int(value) < 65536):
        raise argparse.ArgumentTypeError(f"must be from 1 to 65535, got {value!r}")
    return int(value)


def _version(value: str) -> int:
    if not (value.isdecimal() and 0 < int(value) < 2**63):  # Triton reads it into an int64
        raise argparse.ArgumentTypeError(f"must be from 1 to {2**63 - 1}, got {value!r}")
    return int(value)


def _ranks(value: str) -> str:
    if not all(each.strip().isdecimal() for each in value.split(",")):
        raise argparse.ArgumentTypeError(f"must be numbers such as 2,3, got {value!r}")
    return value


def _origins(value: str) -> str:
    origins = [each.strip().rstrip("/").lower() for each in value.split(",") if each.strip()]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            problem = f"each must be * or such as https://example.com:3000, got {origin!r}"
            raise argparse.ArgumentTypeError(problem)
    return " ".join(origins)


def _url(value: str) -> str:
    if not value.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"must start with http:// or https://, got {value!r}")
    return value.rstrip("/")
