"""Starts the engine's process, exchanges messages with it, and knows whether it still works."""

import asyncio
import pickle
import socket
import subprocess
from collections.abc import Callable

from ..api.errors import RequestError, SetupError, describe_crash, unavailable
from ..engine.messages import HEARTBEAT_SECONDS, Load, Log, Report, Resizing
from ..executor.interface import ExecutorInfo
from ..frames import frame, next_frame
from ..logs import log
from ..processes import Child, start_engine_process
from .outbox import Outbox

_RESIZE_SECONDS = 60  # that a resize of the cache may take, beyond the limit for a step
_EXIT_SECONDS = 10
_READ_AHEAD_BYTES = 16 << 20
_DIED = "the engine's process has died; was it out of memory?"


class EngineClient:
    def __init__(self, load: Load, child: Child | None = None) -> None:
        """The load begins at once. The kernel ends the process if the calling thread ends."""
        self.failure: RequestError | None = None  # why no request can be served now
        self._step_timeout = load.settings.step_timeout
        # An idle engine's last report may be a heartbeat old when a step begins, and may be late.
        self._allowed_silence = self._step_timeout + 2 * HEARTBEAT_SECONDS
        self._silence_left = self._allowed_silence
        self._tasks: list[asyncio.Task[None]] = []
        self._process, self._socket = child or start_engine_process()
        self._socket.sendall(frame(pickle.dumps(load)))

    async def loaded(self) -> ExecutorInfo:
        self._reader, self._writer = await asyncio.open_unix_connection(
            sock=self._socket.dup(), limit=_READ_AHEAD_BYTES
        )
        self._outbox = Outbox(self._writer)
        match await self._receive():
            case ExecutorInfo() as info:
                return info
            case RequestError() as failure:
                raise SetupError(failure.problem)
        raise SetupError(_DIED)

    def listen(
        self, on_report: Callable[[Report], None], on_failure: Callable[[RequestError], None]
    ) -> None:
        """`on_failure` hears of a step that is stuck too, though that one may still return."""
        self._on_failure = on_failure
        self._tasks = [
            asyncio.create_task(self._read(on_report)),
            asyncio.create_task(self._watch()),
            asyncio.create_task(self._outbox.write_backlog()),
        ]

    def send(self, message: object) -> None:
        """It never waits."""
        if not self._reader.at_eof() and not self._writer.is_closing():
            self._outbox.send(message)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        with self._socket:
            self._socket.shutdown(socket.SHUT_WR)
            try:
                await asyncio.to_thread(self._process.wait, _EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()

    async def _receive(self) -> object:
        """The next message that is no log, or None once the process has ended."""
        while data := await next_frame(self._reader):
            message = pickle.loads(data)
            if not isinstance(message, Log):
                return message
            log.log(message.level, "%s", message.text)
        return None

    async def _read(self, on_report: Callable[[Report], None]) -> None:
        try:
            await self._read_until_the_end(on_report)
        except Exception as error:
            log.error("%s", describe_crash(error))
            self._fail(unavailable("the engine's report could not be read; reload the model"))

    async def _read_until_the_end(self, on_report: Callable[[Report], None]) -> None:
        while True:
            message = await self._receive()
            self._silence_left = self._allowed_silence
            if isinstance(message, Report):
                self.failure = None
                on_report(message)
            elif isinstance(message, Resizing):
                self._silence_left += _RESIZE_SECONDS
            else:
                break
        if isinstance(message, RequestError):  # an orderly end, so `serve` stays up for a reload
            self._fail(message)
            await asyncio.to_thread(self._process.wait)
        else:  # it stays a zombie, by which `serve` knows of its death
            self._fail(unavailable(f"{_DIED} Reload the model"))

    async def _watch(self) -> None:
        """It counts its own beats, so that a pause of this process is not blamed on the engine."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._silence_left -= HEARTBEAT_SECONDS
            if self._silence_left < 0 and not self.failure:
                limit = f"step_timeout, which is {self._step_timeout} seconds"
                problem = f"a step has run for longer than {limit}; restart or reload the model"
                self._fail(unavailable(problem))

    def _fail(self, failure: RequestError) -> None:
        log.error("%s", failure)
        self.failure = failure
        self._on_failure(failure)
