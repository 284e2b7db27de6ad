"""`triton-lm serve`: runs a server until a signal arrives or one of its processes dies."""

import threading
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path

from ..api.errors import SetupError
from ..api.settings import Settings
from ..gateway.key import Keys
from ..gateway.server import in_background
from ..gateway.tls import Https, Tls
from .config import require_readable_by_triton, served_stamps
from .exposure import place_triton
from .greeting import greet
from .health import announce, call
from .notes import note
from .pins import download_weights
from .process import Address, Server, run_server
from .repository import SCRATCH_PREFIX, clear_leftovers
from .stubs import StubWatch
from .tls import tls_to_own_triton
from .triton_flags import is_off, triton_value
from .versions import require_own_bundles

_CONNECT_SECONDS = 5  # the gateway tries again at least once a second


def serve(
    repository: Path,
    address: Address,
    extra: list[str],
    openai_port: int | None,
    origins: list[str],
    tls: Tls | None,
    keys: Keys,
    https: Https | None,
) -> None:
    if not repository.is_dir():
        raise SetupError(f"{str(repository)!r} is not a folder; stamp one with triton-lm build")
    address = place_triton(address, extra, has_gateway=bool(openai_port), keys=keys)
    clear_leftovers(repository)
    _check_repository(repository, extra)
    scheme = "https" if https else "http"
    gateway_url = f"{scheme}://{address.target(openai_port)}" if openai_port else ""
    announce(address.url, gateway_url)
    gateway: AbstractContextManager[None] = nullcontext()
    with ExitStack() as stack:
        if openai_port:  # outlives the server, so that requests in flight drain through it
            if is_off(extra, "--allow-grpc"):
                raise SetupError("the gateway reaches Triton over gRPC; drop --allow-grpc")
            triton = address.target(address.grpc_port)
            tls = tls_to_own_triton(tls, extra)
            gateway = in_background(triton, address.host, openai_port, origins, tls, keys, https)
        elif tls:
            raise SetupError("the --triton-... flags are for the gateway; add --openai-port")
        _download(repository)
        running = run_server(
            repository, address, extra, meanwhile=lambda: stack.enter_context(gateway)
        )
        with running as server, suppress(KeyboardInterrupt):
            if gateway_url:
                _require_connection(gateway_url, keys.own_key)
            threading.Thread(target=greet, args=(address.url, gateway_url), daemon=True).start()
            _watch(server)


def _check_repository(repository: Path, extra: list[str]) -> None:
    """Fail before any weights load, or only warn if Triton is told to run without some models."""
    tolerant = (
        triton_value(extra, "--model-control-mode") == "explicit"
        or triton_value(extra, "--model-config-name")
        or is_off(extra, "--exit-on-error")
    )
    awaits_models = triton_value(extra, "--model-control-mode") in ("poll", "explicit")
    has_more = triton_value(extra, "--model-repository")
    if not (awaits_models or has_more or any(map(Path.is_dir, repository.iterdir()))):
        raise SetupError(
            f"{str(repository)!r} holds no model; give a checkpoint, or stamp one there. In a "
            f'container, mount a stamped repository with -v "$PWD/model_repository:{repository}:ro"'
        )
    for folder in sorted(repository.iterdir()):
        try:
            if folder.name.startswith(SCRATCH_PREFIX) and folder.is_dir():
                raise SetupError(
                    f"Triton would take build's scratch folder {str(folder)!r} for a model; "
                    "wait for that build, or remove the folder"
                )
            with suppress(OSError):  # Triton reports a file that it may not open
                require_readable_by_triton(folder)
                require_own_bundles(folder)
        except SetupError as error:
            if not tolerant:
                raise
            note(str(error))


def _download(repository: Path) -> None:
    """Here rather than in the server, where no progress would show."""
    for folder in sorted(repository.iterdir()):
        with suppress(SetupError):  # the server reports it, if it loads this model at all
            for stamp in served_stamps(folder):
                if isinstance(stamp.source, Settings):
                    download_weights(stamp.source)


def _require_connection(gateway_url: str, key: str) -> None:
    """A gateway that cannot reach its own Triton would fail every request."""
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        try:
            call(f"{gateway_url}/v1/models", key=key, verify=False)
            return
        except SetupError as error:
            if time.monotonic() > deadline:
                raise SetupError(
                    f"the gateway cannot use Triton's gRPC port: {error}. With mutual TLS, give "
                    "--triton-client-cert and --triton-client-key that --grpc-root-cert accepts"
                ) from None
        time.sleep(0.1)


def _watch(server: Server) -> None:
    stubs = StubWatch(server.process.pid, server.address.url)
    while True:
        server.check()
        stubs.check()
        time.sleep(1)
