"""Runs tritonserver as a child, and leaves nothing of it behind."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

from ..api.errors import SetupError
from .binaries import tritonserver
from .health import is_ready
from .reaper import reaping
from .triton_flags import SERVICES, is_off, triton_value

_DRAIN_SECONDS = 30  # Triton's own default for requests in flight
# Triton 2.51 copies a form-encoded body, which is what `curl -d` declares, twice onto a
# thread's stack, and crashes if it does not fit. Stack that is never touched costs nothing.
_STACK_BYTES = 256 << 20
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # for the hosts that mean every address
# From the most telling line to the least.
_CAUSES = (
    r"cannot load: (.*?)\"?$",
    r"(failed to load '.*?)\"?$",
    r"(Poll failed for model directory .*?)\"?$",
    r"Invalid argument: (in ensemble .*?)\"?$",
    r"(failed to start .*?)\"?$",
    r"^(Signal .*)",
    r"^E\d.*?\] (.*)",
    r"(.+)",
)


@dataclass(frozen=True)
class Address:
    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 8001
    metrics_port: int = 8002
    triton_hosts: Mapping[str, str] = field(default_factory=dict)  # by service, if not on `host`

    def host_of(self, port: int) -> str:
        """The address that this port listens on."""
        hosts = {self.port(service): host for service, host in self.triton_hosts.items()}
        return hosts.get(port, self.host)

    def target(self, port: int) -> str:
        """Where a client on this machine finds the port."""
        listens_on = self.host_of(port)
        host = _LOOPBACK_OF.get(listens_on, listens_on)
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def port(self, service: str) -> int:
        return int(getattr(self, f"{service}_port"))

    @property
    def url(self) -> str:
        return f"http://{self.target(self.http_port)}"


def require_free(host: str, ports: dict[str, int]) -> None:
    """`ports` is by flag."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with ExitStack() as held:
        for flag, port in ports.items():
            try:
                held.enter_context(socket.create_server((host, port), family=family))
            except (OSError, OverflowError) as error:
                reason = str(error).split(" (while")[0]
                raise SetupError(
                    f"cannot listen on {host} port {port} ({reason}); change {flag} or --host"
                ) from None


class Server:
    def __init__(self, process: "subprocess.Popen[str]", address: Address, log: IO[str]) -> None:
        self.process = process
        self.address = address
        self._causes: dict[str, str] = {}
        self._reader = threading.Thread(target=self._copy_log, args=(log,), daemon=True)
        self._reader.start()

    def wait_until_ready(self, services: list[str]) -> None:
        """Triton binds its ports after loading, so an answer on one may be another server's."""
        ports = {f"--{service}-port": self.address.port(service) for service in services}
        # In this order, because listing every stub's sockets would take a core from the load.
        while not (is_ready(self.address.url) and self._listens_on(set(ports.values()))):
            try:
                self.check()
            except SetupError:
                for flag, port in ports.items():  # say which port it lost, if it lost one
                    require_free(self.address.host_of(port), {flag: port})
                raise
            time.sleep(0.05)
        self._causes.clear()  # whatever it complained of while starting, it survived

    def check(self) -> None:
        """Raise if the server has exited."""
        status = self.process.poll()
        if status is not None:
            self._reader.join(2)
            causes = (self._causes[key] for key in _CAUSES if key in self._causes)
            cause = next(causes, "it logged no cause")
            raise SetupError(f"tritonserver exited with status {status}: {cause}")

    def stop(self, drain_seconds: float) -> None:
        self.process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(drain_seconds)
        finally:  # a second Ctrl-C ends the wait
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._reader.join(2)

    def _listens_on(self, ports: set[int]) -> bool:
        try:
            server = psutil.Process(self.process.pid)
            for process in (server, *server.children(recursive=True)):  # it may be a wrapper
                sockets = process.net_connections("tcp")
                if ports <= {sock.laddr.port for sock in sockets if sock.status == "LISTEN"}:
                    return True
        except psutil.NoSuchProcess:
            pass
        except psutil.AccessDenied:  # a privileged binary hides its sockets, and so does a dead one
            return self.process.poll() is None
        return False

    def _copy_log(self, log: IO[str]) -> None:
        for line in self.process.stdout or ():
            with suppress(OSError, ValueError):  # keep reading, or the server blocks on the pipe
                print(line, end="", file=log, flush=True)
            for pattern in _CAUSES:
                if match := re.search(pattern, line.rstrip()):
                    keep = self._causes.get(pattern) if pattern in _CAUSES[:2] else None
                    self._causes[pattern] = keep or match[1].replace('\\"', '"')


@contextmanager
def run_server(
    repository: Path,
    address: Address,
    extra: list[str],
    log: IO[str] = sys.stderr,
    meanwhile: Callable[[], object] = lambda: None,
) -> Iterator[Server]:
    """A server that is ready. It drains on the way out, unless it is left by an error.

    `meanwhile` is called while the server loads.
    """
    with reaping() as reaper:
        command, environment = tritonserver(reaper.folder)
        environment["TMPDIR"] = str(reaper.folder)  # a killed stub cannot remove its own folders
        path = repository.absolute()
        if not str(path).isascii():  # the stub cannot import from such a path
            path = reaper.folder / "repository"
            path.symlink_to(repository.absolute())
        command.append(f"--model-repository={path}")
        command.append(f"--backend-config=python,shm-region-prefix-name={reaper.folder.name}-shm")
        for service in SERVICES:
            host = address.host_of(address.port(service))
            if service == "grpc" and ":" in host:
                host = f"[{host}]"
            command.append(f"--{service}-address={host}")
            command.append(f"--{service}-port={address.port(service)}")
        process = subprocess.Popen(
            reaper.launched(command + extra, _STACK_BYTES),
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # its own group, which Ctrl-C misses and `stop` kills whole
            pass_fds=[reaper.pipe],
        )
        server = Server(process, address, log)
        drain = 0
        services = [service for service in SERVICES if not is_off(extra, f"--allow-{service}")]
        try:
            meanwhile()
            server.wait_until_ready(services)
            yield server
            drain = _drain_seconds(extra) + 10
        finally:
            server.stop(drain)


def _drain_seconds(extra: list[str]) -> int:
    given = triton_value(extra, "--exit-timeout-secs")
    return int(given) if given.isdecimal() else _DRAIN_SECONDS
