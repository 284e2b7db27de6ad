"""The `triton-lm` command."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ..api.errors import SetupError
from ..api.settings import Settings
from ..gateway.key import Keys, read_keys
from ..gateway.server import create_server
from ..gateway.tls import Https, Tls
from . import health
from .arguments import SETTINGS, STAMP_FLAGS, make_parser
from .build import stamp
from .integrity import require_intact
from .join import join
from .models import Model, default_name, plan_models
from .notes import note
from .pins import resolve_all
from .preflight import require_room_before_download
from .process import Address, require_free
from .reaper import reaping
from .remove import remove
from .serve import serve
from .signals import stopping_on_signals
from .tls import read_https, read_tls
from .triton_flags import SERVICES, check_triton_flags, take_ports, triton_value
from .upgrade import upgrade

# With these, Triton may load configs that we have not written, or is told how to treat them.
_OTHER_CONFIGS = (
    "--model-repository",
    "--model-store",
    "--model-control-mode",
    "--strict-model-config",
)


def _verify(model_dir: Path, version: int | None = None, original: str | None = None) -> None:
    from .verify import verify  # imports torch

    verify(model_dir, version, original)


def _settings(args: argparse.Namespace) -> Settings:
    given = {setting.name: getattr(args, setting.name, None) for setting in SETTINGS}
    values: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return Settings(**values)


def _fit(args: argparse.Namespace) -> None:
    (resolved,) = resolve_all(_settings(args), [args.checkpoint], args.task)
    from .fit import report  # imports torch

    print(report(resolved, args.gpu_memory))


def _build(args: argparse.Namespace, output: Path, version: int | None = None) -> list[Model]:
    if len(args.checkpoints) > 1:
        for flag in ("name", "revision", "adapter", "lora", "lora_folder"):
            if getattr(args, flag):
                raise SetupError(
                    f"--{flag.replace('_', '-')} fits one checkpoint; stamp them one at a time"
                )
    settings = _settings(args)
    engines = []
    all_resolved = resolve_all(settings, args.checkpoints, args.task)
    for checkpoint, resolved in zip(args.checkpoints, all_resolved, strict=True):
        require_intact(resolved)
        engines.append((default_name(checkpoint) if args.name is None else args.name, resolved))
    for resolved in all_resolved:
        if resolved.lora or resolved.draft_model or resolved.tensor_parallel > 1:
            from .companions import check_companions  # imports torch

            check_companions(resolved)
        if args.command == "serve":
            require_room_before_download(resolved)
        elif args.gpu_memory:
            from .fit import require_fit  # imports torch

            require_fit(resolved, args.gpu_memory)
    clients = [family.strip() for family in args.clients.split(",")] if args.clients else []
    models = plan_models(engines, clients, streaming=not args.no_streaming)
    return stamp(models, output, bool(args.bundle), _verify if args.verify else None, version)


def _gateway_options(args: argparse.Namespace) -> tuple[list[str], Tls | None, Keys, Https | None]:
    return args.cors_origins.split(), read_tls(args), read_keys(args.api_keys), read_https(args)


def _serve(args: argparse.Namespace, extra: list[str]) -> None:
    if bool(args.checkpoints) == bool(args.model_repository):
        raise SetupError("give either a checkpoint or --model-repository DIR")
    for name in ("cors_origins", "api_keys", "tls_cert", "tls_key"):
        if getattr(args, name) and not args.openai_port:
            raise SetupError(f"--{name.replace('_', '-')} is for the gateway; add --openai-port")
    ports = {f"--{service}-port": getattr(args, f"{service}_port") for service in SERVICES}
    if args.openai_port:
        ports["--openai-port"] = args.openai_port
    check_triton_flags(extra, args.host)
    require_free(args.host, ports)
    address = Address(args.host, args.http_port, args.grpc_port, args.metrics_port)
    gateway = (args.openai_port, *_gateway_options(args))
    if args.model_repository:
        for name in (*STAMP_FLAGS, *(setting.name for setting in SETTINGS)):
            if getattr(args, name) is not None:
                raise SetupError(
                    f"--{name.replace('_', '-')} cannot change a stamped repository; stamp it again"
                )
        serve(args.model_repository, address, extra, *gateway)
        return
    with reaping() as reaper:
        _build(args, reaper.folder / "models")
        # Our configs are whole, and Triton would take over a second to find that out.
        if not any(triton_value(extra, flag) for flag in _OTHER_CONFIGS):
            extra = [*extra, "--disable-auto-complete-config"]
        serve(reaper.folder / "models", address, extra, *gateway)


def _run(args: argparse.Namespace, extra: list[str]) -> None:
    match args.command:
        case "build":
            for model in _build(args, args.output, args.version):
                print(f"stamped {args.output / model.name / str(args.version or '')}")
        case "fit":
            _fit(args)
        case "upgrade":
            print("\n".join(upgrade(args.repository)))
        case "remove":
            for folder in remove(args.model_dir, args.version):
                print(f"removed {folder}")
        case "serve":
            with stopping_on_signals():
                _serve(args, extra)
        case "batch":
            from .batch import batch  # no other command needs its imports

            with stopping_on_signals():
                batch(args)
        case "join":
            with stopping_on_signals():
                join(args.model_dir, [*map(int, args.ranks.split(","))], args.version)
        case "verify":
            _verify(args.model_dir, args.version, args.original)
        case "gateway":
            require_free(args.host, {"--port": args.port})
            create_server(args.triton, args.host, args.port, *_gateway_options(args), "info").run()
        case "health":
            print(f"healthy: {', '.join(health.check_engines(args.url, args.gateway))}")


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    cut = words.index("--") if words[:1] == ["serve"] and "--" in words else len(words)
    ports, extra = take_ports(words[cut + 1 :])
    try:
        _run(make_parser().parse_args(words[:cut] + ports), extra)
    except (SetupError, OSError) as error:
        note(" ".join(str(error).splitlines()))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
