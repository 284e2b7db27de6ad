"""Lets the processes that serve one model ask each other questions.

Each instance of a model is a process of its own, called a stub, and Triton gives a request to
whichever is free. During a reload, the old stubs also run on until their requests have ended. So
a pull, a cancellation or a health check can arrive at any of them, and must be passed on.

Each stub listens on an abstract Unix socket, which leaves no file behind, and talks only to
processes of its own user. A connection carries one question and its answer.
"""

import logging
import os
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b

import psutil

from ..api.errors import describe_crash

log = logging.getLogger("triton_lm")

ANSWER_SECONDS = 5.0
Handler = Callable[[bytes], bytes]


class Peers:
    """The other stubs of this model, of any version. Each is named by its process id."""

    def __init__(self, model: str) -> None:
        # Containers can share their sockets while each has process ids of its own.
        scope = ascii((os.readlink("/proc/self/ns/pid"), os.getppid(), model))
        self._prefix = f"\0triton-lm-{blake2b(scope.encode(), digest_size=12).hexdigest()}"
        self.handlers: dict[str, Handler] = {}  # by verb; one that is missing answers b""
        self._pids: set[int] = set()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"{self._prefix}-{os.getpid()}")
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, daemon=True).start()
        # A stub listens before it greets, so of two that start together one finds the other.
        for stub in _other_stubs():
            with suppress(OSError), self._connect(stub.pid, ANSWER_SECONDS):
                self._pids.add(stub.pid)

    @property
    def pids(self) -> list[int]:
        return list(self._pids)

    def ask(
        self, pid: int, verb: str, argument: bytes = b"", timeout: float | None = ANSWER_SECONDS
    ) -> bytes:
        """The peer's answer, or b"" if it has gone. Raises TimeoutError if it does not answer."""
        try:
            with self._connect(pid, timeout) as connection:
                connection.sendall(verb.encode() + b" " + argument)
                connection.shutdown(socket.SHUT_WR)
                return _read_all(connection)
        except ConnectionRefusedError:
            self._pids.discard(pid)
        except ConnectionError:
            pass
        return b""

    def strangers(self) -> list[psutil.Process]:
        """Stubs of this model and version that do not listen: yet, or ever, as in release 0.1."""
        found, own = [], _model_file(psutil.Process())
        for stub in _other_stubs():
            with suppress(psutil.Error):
                if stub.pid not in self._pids and _model_file(stub) == own:
                    found.append(stub)
        return found

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes `accept`
        self._listener.close()

    def _connect(self, pid: int, timeout: float | None) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(timeout)
            connection.connect(f"{self._prefix}-{pid}")
            _trusted_pid(connection)
        except OSError:
            connection.close()
            raise
        return connection

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with suppress(OSError, RuntimeError):  # closed, or out of files or threads for now
                connection, _ = self._listener.accept()
                threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        try:
            with suppress(ConnectionError), connection:
                self._pids.add(_trusted_pid(connection))
                verb, _, argument = _read_all(connection).partition(b" ")
                if handler := self.handlers.get(verb.decode()):
                    connection.sendall(handler(argument))
        except Exception as error:
            log.error("another instance got no answer: %s", describe_crash(error))


def _trusted_pid(connection: socket.socket) -> int:
    pid, uid, _ = struct.unpack(
        "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    if uid != os.geteuid():
        raise ConnectionRefusedError("the process belongs to another user")
    return int(pid)


def _read_all(connection: socket.socket) -> bytes:
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def _other_stubs() -> list[psutil.Process]:
    return [each for each in psutil.Process(os.getppid()).children() if each.pid != os.getpid()]


def _model_file(stub: psutil.Process) -> list[str]:
    """NAME, VERSION and model.py, from the path that is a stub's first argument."""
    return "".join(stub.cmdline()[1:2]).split("/")[-3:]
