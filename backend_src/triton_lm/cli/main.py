"""The `triton-lm` command."""

import argparse
import re
import sys
from dataclasses import fields, replace
from pathlib import Path

from ..api.errors import SetupError
from ..api.settings import Settings
from ..contracts import FAMILIES
from . import health
from .build import Model, default_name, plan_models, stamp
from .flags import SERVICES, AddLora, LastWins, Once, Switch, check_triton_flags, take_ports
from .join import join
from .pins import resolve
from .process import Address, require_free
from .reaper import reaping
from .serve import serve
from .signals import stopping_on_signals

_SETTINGS = [setting for setting in fields(Settings) if setting.name != "checkpoint"]
_STAMP_FLAGS = ["name", "clients", "no_streaming", "bundle", "verify"]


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
    for setting in _SETTINGS:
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


def _parser() -> argparse.ArgumentParser:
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
    _add_stamp_flags(sub)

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
    _add_stamp_flags(sub)

    sub = command("join", "Run some ranks of a model that Triton loads on another machine.")
    sub.add_argument("model_dir", type=Path, metavar="MODEL_DIR", help="a copy of its directory")
    sub.add_argument(
        "--ranks", type=_ranks, required=True, metavar="A,B", help="their numbers, one for each GPU"
    )

    sub = command("verify", "Compare a stamped model with plain transformers at full precision.")
    sub.add_argument(
        "model_dir", type=Path, metavar="MODEL_DIR", help="such as model_repository/gpt2"
    )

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

    sub = command("health", "Exit with 0 only if a server and all its engines can serve.")
    sub.add_argument(
        "--url",
        type=_url,
        default=health.announced_url() or Address().url,
        help="Triton's HTTP address (default: %(default)s)",
    )
    return parser


def _port(value: str) -> int:
    if not (value.isdecimal() and 0 < int(value) < 65536):
        raise argparse.ArgumentTypeError(f"must be from 1 to 65535, got {value!r}")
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


def _verify(model_dir: Path) -> None:
    from .verify import verify  # imports torch

    verify(model_dir)


def _build(args: argparse.Namespace, output: Path) -> list[Model]:
    given = {s.name: value for s in _SETTINGS if (value := getattr(args, s.name)) is not None}
    if len(args.checkpoints) > 1:
        for flag in ("name", "revision", "adapter", "lora"):
            if getattr(args, flag):
                raise SetupError(f"--{flag} fits one checkpoint; stamp them one at a time")
    settings = Settings(**given)
    engines = [
        (
            default_name(each) if args.name is None else args.name,
            resolve(replace(settings, checkpoint=each)),
        )
        for each in args.checkpoints
    ]
    if settings.lora or settings.draft_model or settings.tensor_parallel > 1:
        from .fit import check_fit  # imports torch

        for _, resolved in engines:
            check_fit(resolved)
    clients = [family.strip() for family in args.clients.split(",")] if args.clients else []
    models = plan_models(engines, clients, streaming=not args.no_streaming)
    stamp(models, output, bool(args.bundle), _verify if args.verify else None)
    return models


def _serve(args: argparse.Namespace, extra: list[str]) -> None:
    if bool(args.checkpoints) == bool(args.model_repository):
        raise SetupError("give either a checkpoint or --model-repository DIR")
    if args.cors_origins and not args.openai_port:
        raise SetupError("--cors-origins is for the gateway; add --openai-port")
    names = ("http_port", "grpc_port", "metrics_port", "openai_port")
    ports = {f"--{name.replace('_', '-')}": port for name in names if (port := getattr(args, name))}
    check_triton_flags(extra, args.host)
    require_free(args.host, ports)
    address = Address(args.host, args.http_port, args.grpc_port, args.metrics_port)
    if args.model_repository:
        for name in (*_STAMP_FLAGS, *(setting.name for setting in _SETTINGS)):
            if getattr(args, name) is not None:
                raise SetupError(
                    f"--{name.replace('_', '-')} cannot change a stamped repository; stamp it again"
                )
        serve(args.model_repository, address, extra, args.openai_port, args.cors_origins.split())
        return
    with reaping() as reaper:
        _build(args, reaper.folder / "models")
        serve(reaper.folder / "models", address, extra, args.openai_port, args.cors_origins.split())


def _run(args: argparse.Namespace, extra: list[str]) -> None:
    match args.command:
        case "build":
            for model in _build(args, args.output):
                print(f"stamped {args.output / model.name}")
        case "serve":
            with stopping_on_signals():
                _serve(args, extra)
        case "join":
            with stopping_on_signals():
                join(args.model_dir, [*map(int, args.ranks.split(","))])
        case "verify":
            _verify(args.model_dir)
        case "gateway":
            from ..gateway.server import in_foreground

            require_free(args.host, {"--port": args.port})
            in_foreground(args.triton, args.host, args.port, args.cors_origins.split())
        case "health":
            print(f"healthy: {', '.join(health.check_engines(args.url))}")


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    cut = words.index("--") if words[:1] == ["serve"] and "--" in words else len(words)
    ports, extra = take_ports(words[cut + 1 :])
    try:
        _run(_parser().parse_args(words[:cut] + ports), extra)
    except SetupError as error:
        print(f"triton-lm: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
