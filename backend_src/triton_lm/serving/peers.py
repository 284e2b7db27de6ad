"""Lets the stubs of one Triton find and ask each other.

Each instance of a model is a process of its own, called a stub. During a reload, the old stubs run
on until their requests have ended. Each listens on an abstract Unix socket, which leaves no file
behind, and talks only to processes of its own user. It greets the others when it can serve, and
again when Triton closes it. So one that is gone without that second greeting has died.
"""

import asyncio
import json
import os
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import psutil

from ..api.errors import describe_crash, unavailable
from ..frames import frame, next_frame
from ..logs import log

_ANSWER_SECONDS = 5

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True)
class Peer:
    pid: int
    model: str
    version: int
    instance: str
    load: str  # the same for the instances that Triton loaded together, or added to them
    loaded_at: float  # on the monotonic clock, which processes share
    is_leaving: bool = False


class Peers:
    """A connection begins with a verb and its arguments, as JSON."""

    def __init__(self, me: Peer) -> None:
        self.me = me
        self.known: dict[int, Peer] = {}  # all that have greeted, by process id
        self.gone: set[int] = set()  # those of them that no longer listen
        # By verb. A question gets one answer, and a service gets the connection.
        self.questions: dict[str, Callable[..., Any]] = {"greet": self._on_greeting}
        self.services: dict[str, Callable[[Connection], Awaitable[None]]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    def of(self, model: str) -> list[Peer]:
        """That model's other stubs, of any version, as far as they are not known to be gone."""
        alive = (peer for pid, peer in list(self.known.items()) if pid not in self.gone)
        return [peer for peer in alive if peer.model == model]

    def instances(self) -> list[Peer]:
        """The other stubs of this model and version."""
        return [peer for peer in self.of(self.me.model) if peer.version == self.me.version]

    @asynccontextmanager
    async def joined(self) -> AsyncIterator[None]:
        """A stub listens before it greets, so of two that start together one finds the other."""
        address = _address(self.me.pid)
        server = await asyncio.start_unix_server(self._serve, address, backlog=socket.SOMAXCONN)
        with closing(server):
            await self._greet_all()
            try:
                yield
            finally:
                await self.leave()

    async def leave(self) -> None:
        """Tell the others to send no new work. This stub still answers them."""
        if not self.me.is_leaving:
            self.me = replace(self.me, is_leaving=True)
            await self._greet_all()

    @asynccontextmanager
    async def connect(self, pid: int, verb: str, *arguments: Any) -> AsyncIterator[Connection]:
        """Raises ConnectionError if that process has gone."""
        try:
            reader, writer = await asyncio.open_unix_connection(_address(pid))
        except ConnectionRefusedError:
            self.gone |= self.known.keys() & {pid}
            raise
        with closing(writer):
            if not _is_own_user(writer):
                raise ConnectionRefusedError("the process belongs to another user")
            writer.write(frame(json.dumps([verb, *arguments]).encode()))
            yield reader, writer

    async def ask_all(self, peers: Iterable[Peer], verb: str, *arguments: Any) -> dict[Peer, Any]:
        """The answers of those that are still there. Raises RequestError if one keeps silent."""
        asked = list(peers)

        async def ask() -> list[Any]:  # cancelled in `wait_for`, a bare `gather` logs a traceback
            return await asyncio.gather(*(self._ask(peer.pid, verb, *arguments) for peer in asked))

        try:
            answers = await asyncio.wait_for(ask(), _ANSWER_SECONDS)
        except asyncio.TimeoutError:
            raise unavailable(f"an instance did not answer in {_ANSWER_SECONDS} seconds") from None
        return {peer: answer for peer, answer in zip(asked, answers, strict=True) if answer}

    async def _ask(self, pid: int, verb: str, *arguments: Any) -> Any:
        with suppress(ConnectionError):
            async with self.connect(pid, verb, *arguments) as (reader, _):
                return json.loads(await next_frame(reader) or "null")
        return None

    async def _greet_all(self) -> None:
        async def greet(pid: int) -> None:
            if answer := await self._ask(pid, "greet", asdict(self.me)):
                self._on_greeting(answer)

        stubs = {stub.pid for stub in psutil.Process(os.getppid()).children()} - {self.me.pid}
        greetings = {asyncio.create_task(greet(pid)) for pid in stubs}
        if greetings:  # one that is late goes on after the wait
            _, late = await asyncio.wait(greetings, timeout=_ANSWER_SECONDS)
            self._tasks |= late

    def _on_greeting(self, values: dict[str, Any]) -> dict[str, Any]:
        peer = Peer(**values)
        if self.known.get(peer.pid) != replace(peer, is_leaving=True):  # this news may be older
            self.known[peer.pid] = peer
            self.gone.discard(peer.pid)
        return asdict(self.me)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(ConnectionError), closing(writer):
                opening = await next_frame(reader) if _is_own_user(writer) else None
                verb, *arguments = json.loads(opening or "[null]")
                if verb in self.services:
                    await self.services[verb]((reader, writer))
                elif verb in self.questions:
                    writer.write(frame(json.dumps(self.questions[verb](*arguments)).encode()))
        except Exception as error:
            log.error("another model's process got no answer: %s", describe_crash(error))


def _address(pid: int) -> str:
    # Containers can share their sockets while each has process ids of its own.
    return f"\0triton-lm-{os.readlink('/proc/self/ns/pid')}-{pid}"


def _is_own_user(writer: asyncio.StreamWriter) -> bool:
    connection = writer.get_extra_info("socket")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _, uid, _ = struct.unpack("iII", credentials)
    return bool(uid == os.geteuid())
