"""Runs the gateway's app."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..api.errors import SetupError
from ..processes import calm_the_collector
from .key import Keys, read_keys
from .tls import Https, Tls

_DRAIN_SECONDS = 30


def create_server(
    triton: str,
    host: str,
    port: int,
    origins: Sequence[str],
    tls: Tls | None,
    keys: Keys,
    https: Https | None,
    log_level: str,
) -> Any:
    try:
        import uvicorn

        from .app import create_app
    except ModuleNotFoundError as error:
        raise SetupError(
            f"the gateway needs {error.name}; install triton-lm's extra [openai]"
        ) from None
    app = create_app(triton, keys, origins, tls)
    calm_the_collector()
    config = uvicorn.Config(
        app,
        host,
        port,
        log_level=log_level,
        access_log=False,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
        ssl_certfile=https.cert if https else None,
        ssl_keyfile=https.key if https else None,
    )
    return uvicorn.Server(config)


@contextmanager
def in_background(
    triton: str,
    host: str,
    port: int,
    origins: Sequence[str] = (),
    tls: Tls | None = None,
    keys: Keys | None = None,
    https: Https | None = None,
) -> Iterator[None]:
    server = create_server(triton, host, port, origins, tls, keys or read_keys(), https, "warning")
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    while not server.started:
        if not thread.is_alive():
            raise SetupError(f"the gateway did not start on port {port}; change --openai-port")
        time.sleep(0.02)
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
