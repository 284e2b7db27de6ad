"""`triton-lm serve`: a server in the foreground, until a signal or a death."""

import json
import shlex
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ..checkpoint import fetch, is_folder
from ..errors import SetupError
from ..settings import Settings
from ..stamp import Stamp
from .config import stamped_parameters
from .health import call, engines
from .process import Address, Server, run_server

_SAMPLE = {"text_input": "def fib(n):", "max_tokens": 32, "temperature": 0}


def stop_on_signals() -> None:
    """Make each of them unwind the stack, as Ctrl-C does."""
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN:  # nohup
            signal.signal(each, signal.default_int_handler)


def serve(repository: Path, address: Address, extra: list[str], openai_port: int | None) -> None:
    if not repository.is_dir():
        raise SetupError(f"{str(repository)!r} is not a folder; stamp one with triton-lm build")
    with ExitStack() as stack:
        if openai_port:  # outlives the server, so that requests in flight drain through it
            from ..gateway.running import in_background

            triton = address.target(address.grpc_port)
            stack.enter_context(in_background(triton, address.host, openai_port))
        _download(repository)
        with run_server(repository, address, extra) as server, suppress(KeyboardInterrupt):
            threading.Thread(target=_greet, args=(address, openai_port), daemon=True).start()
            _watch(server)


def _download(repository: Path) -> None:
    """Here rather than in the server, where no progress would show."""
    for folder in sorted(repository.iterdir()):
        with suppress(SetupError):  # the server reports it, if it loads this model at all
            settings = Stamp.from_parameters(stamped_parameters(folder) or {}).source
            if isinstance(settings, Settings):
                for source, revision in (
                    (settings.checkpoint, settings.revision),
                    (settings.adapter, settings.adapter_revision),
                ):
                    if source and not is_folder(source):
                        fetch(source, revision)


def _greet(address: Address, openai_port: int | None) -> None:
    for name in engines(address.url):
        url = f"{address.url}/v2/models/{name}/generate"
        print(f"\n{name} is ready.\n")
        try:
            print(f"{_SAMPLE['text_input']}{call(url, _SAMPLE, timeout=600)['text_output']}\n")
        except SetupError as error:  # such as a context too short for the sample
            print(f"triton-lm: no sample completion: {error}", file=sys.stderr)
        print(f"Try it:\n  curl {url} -d {shlex.quote(json.dumps(_SAMPLE))}")
    if openai_port:
        print(f"OpenAI clients: http://{address.target(openai_port)}/v1")
    print("Ctrl-C stops the server.", flush=True)


def _watch(server: Server) -> None:
    suspects: set[int] = set()
    while True:
        server.check()
        dead = server.dead_models()
        if dead & suspects:  # twice in a row, so not an unload in progress
            raise SetupError(f"a model's process (pid {min(dead)}) died; was it out of memory?")
        suspects = dead
        time.sleep(1)
