"""The user's own commands: `build.py`, and then `triton-lm serve` with the gateway."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tritonclient.grpc import InferenceServerClient

from ..common import free_ports
from .client import HOST, Route, request
from .fast_paths import losses
from .machine import ROOT

_TRITON_LM = [sys.executable, "-c", "from triton_lm.cli.main import main; raise SystemExit(main())"]
_READY = "Ctrl-C stops the server."  # it follows the sample completions, so the server is idle
_STOP_SECONDS = 45
_PR_SET_PDEATHSIG = 1


def stamp(repository: Path, checkpoint: Path, precision: str, *flags: str) -> None:
    """The model is named after its precision."""
    command = [sys.executable, ROOT / "build.py", checkpoint, "--output", repository]
    command += ["--name", precision, "--precision", precision, *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"build.py failed: {_last_line(result.stderr)}")


class Server:
    def __init__(self, repository: Path, log: Path) -> None:
        self._ports = dict(zip(("http", "grpc", "metrics", "openai"), free_ports(4), strict=True))
        self._log = log
        command = [*_TRITON_LM, "serve", "--model-repository", repository, "--host", HOST]
        command += [f"--{service}-port={port}" for service, port in self._ports.items()]
        command += ["--", "--model-control-mode=explicit", "--load-model=*"]
        prctl = ctypes.CDLL(None).prctl
        with log.open("ab") as file:
            self._log_start = file.tell()
            self._process = subprocess.Popen(
                command,
                env={
                    name: text for name, text in os.environ.items() if name != "TRITON_LM_API_KEY"
                },
                stdout=file,
                stderr=file,
                # If we crash, the server must not keep the card from the later rows.
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )

    def wait_until_ready(self) -> None:
        while _READY not in self._logged():
            if self._process.poll() is not None:
                raise RuntimeError(f"the server did not start: {_last_line(self._logged())}")
            time.sleep(0.1)

    def stop(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()

    def triton(self, model: str, action: str = "generate") -> Route:
        return Route(self._ports["http"], f"/v2/models/{model}/{action}")

    def gateway(self, action: str) -> Route:
        return Route(self._ports["openai"], f"/v1/{action}")

    def load(self, model: str) -> None:
        """Over HTTP, a load would hold a thread of Triton's, and the requests dealt to it."""
        with InferenceServerClient(f"{HOST}:{self._ports['grpc']}") as client:
            client.load_model(model)

    def metric(self, name: str, model: str, **labels: str) -> float:
        with request(Route(self._ports["metrics"], "/metrics")) as response:
            text = response.read().decode()
        wanted = {f'{label}="{value}"' for label, value in {"model": model, **labels}.items()}
        for found, value in re.findall(rf"^triton_lm_{name}\{{(.*)\}} (\S+)$", text, re.MULTILINE):
            if wanted <= set(found.split(",")):
                return float(value)
        raise RuntimeError(f"{model} has no metric {name}")

    def messages(self, model: str) -> list[str]:
        """What the model's instances have logged."""
        return re.findall(rf'\] "?{re.escape(model)}: (.*?)"?$', self._logged(), re.MULTILINE)

    def lost_fast_paths(self, model: str) -> list[str]:
        lost = losses(self.messages(model))
        fallbacks = self.metric("fallbacks", model)
        if fallbacks:
            lost.append(f"the metric fallbacks is {fallbacks:g}; see {self._log}")
        return lost

    def _logged(self) -> str:
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")


@contextmanager
def starting(repository: Path, log: Path) -> Iterator[Server]:
    """A server that is still loading."""
    server = Server(repository, log)
    try:
        yield server
    finally:
        server.stop()


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
