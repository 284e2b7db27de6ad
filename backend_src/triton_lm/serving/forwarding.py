"""Both ends of a forwarding model's connection to the stub that holds its engine.

A connection carries one call, and closing it cancels the call. The engine's stub first says that it
accepts the call. The forwarding model asks for each update after the first by sending a byte. Until
then the update grows in the engine's stub.
"""

import asyncio
import itertools
import time
from contextlib import suppress
from functools import partial

from ..api.errors import RequestError, as_request_error, unavailable
from ..api.output import Send, Update
from ..api.request import Request
from ..concurrency import off_loop
from ..contracts import relay
from ..frames import frame, next_frame
from ..frontend.stats import Stats
from ..tracing import current_span, start_span
from .generation import Source
from .instances import Instances
from .peers import Connection, Peer, Peers

_ACCEPTED = frame(b"accepted")
_NEXT = b"\1"


class Forwarder:
    """A Source. It looks for the engine at each call: models load in parallel, and come and go.

    A call goes to the engine's version that has our own number. While that one is not loaded,
    as during a rollback, requests that name no version must not be lost, so the newest answers.
    """

    def __init__(self, engine: str, peers: Peers) -> None:
        self._engine = engine
        self._peers = peers
        self._turn = itertools.count()

    async def generate(self, requests: list[Request], send: Send) -> Update:
        size = sum(request.size() for request in requests)
        span = current_span.get()
        call = relay.Call(requests, trace=span.context if span else {})
        payload = await off_loop(partial(relay.pack_call, call), size)
        return await self._forward("generate", payload, send)

    async def check(self) -> None:
        await self._forward("health", b"", send=_ignore)

    def is_ready(self) -> bool:
        return bool(self._candidates())

    async def _forward(self, verb: str, payload: bytes, send: Send) -> Update:
        """Only a call that was not accepted goes to another stub: it may be why this one died."""
        tried: set[int] = set()
        while untried := [peer for peer in self._candidates() if peer.pid not in tried]:
            pid = untried[next(self._turn) % len(untried)].pid
            tried.add(pid)
            with suppress(ConnectionError):
                async with self._peers.connect(pid, verb) as (reader, writer):
                    writer.write(frame(payload))
                    if await next_frame(reader):
                        return await self._receive((reader, writer), send)
        raise self._unavailable("is not loaded, or is of an earlier release: run triton-lm upgrade")

    async def _receive(self, connection: Connection, send: Send) -> Update:
        reader, writer = connection
        while data := await next_frame(reader):
            (reply,) = await off_loop(partial(relay.unpack_replies, data), len(data))
            update = reply.unwrap()
            if update and update.final:
                return update
            await send(update)
            writer.write(_NEXT)
        raise self._unavailable("has stopped answering")

    def _candidates(self) -> list[Peer]:
        """The instances of the engine's latest load."""
        me = self._peers.me
        engines = self._serving(self._engine)
        own = [peer for peer in engines if peer.version == me.version]
        # Triton does not say whether a request named our version. It did if a newer one serves.
        is_newest = all(peer.version <= me.version for peer in self._serving(me.model))
        allowed = own or (engines if is_newest else [])
        latest = max(allowed, key=lambda peer: (peer.version, peer.loaded_at), default=None)
        return [peer for peer in allowed if latest and peer.load == latest.load]

    def _serving(self, model: str) -> list[Peer]:
        return [peer for peer in self._peers.of(model) if not peer.is_leaving]

    def _unavailable(self, problem: str) -> RequestError:
        return unavailable(f"the model {self._engine!r}, which holds the engine, {problem}")


async def _ignore(update: Update | None) -> None:
    pass


class ForwardedCalls:
    """The engine's end. Triton does not know of these calls, so they are drained here."""

    def __init__(self, engine: Source, instances: Instances, stats: Stats, peers: Peers) -> None:
        self._engine = engine
        self._instances = instances
        self._stats = stats
        self._peers = peers
        self._num_open = 0
        peers.services["generate"] = self._serve
        peers.services["health"] = self._report_health

    async def drain(self) -> None:
        await self._peers.leave()
        while self._num_open:
            await asyncio.sleep(0.01)

    async def _serve(self, connection: Connection) -> None:
        reader, writer = connection
        payload = await next_frame(reader)
        if not payload or self._peers.me.is_leaving:
            return
        writer.write(_ACCEPTED)
        requested = asyncio.Semaphore(0)

        async def send(update: Update | None) -> None:
            writer.write(await _framed(relay.Reply("", 0, update)))
            await requested.acquire()

        self._num_open += 1
        answering = asyncio.create_task(self._answer(payload, send, writer))
        try:
            while await reader.read(1):
                requested.release()
        finally:
            answering.cancel()
            self._num_open -= 1

    async def _answer(self, payload: bytes, send: Send, writer: asyncio.StreamWriter) -> None:
        arrival = time.monotonic()
        outcome = "cancelled"
        span = None
        try:
            call = await off_loop(partial(relay.unpack_call, payload), len(payload))
            span = start_span("call", call.trace)
            last = await self._engine.generate(call.requests, send)
            writer.write(await _framed(relay.Reply("", 0, last)))
            outcome = "success"
        except asyncio.CancelledError:
            raise
        except BaseException as cause:  # a panic in a library written in Rust is no Exception
            error = as_request_error(cause)
            writer.write(await _framed(relay.Reply.refusal("", error)))
            outcome = error.outcome
        finally:
            self._stats.end_request(outcome, time.monotonic() - arrival)
            if span:
                span.end(outcome)

    async def _report_health(self, connection: Connection) -> None:
        reader, writer = connection
        await next_frame(reader)
        writer.write(_ACCEPTED)
        reply = relay.Reply("", 0, Update([], final=True))
        try:
            await self._instances.check()
        except RequestError as error:
            reply = relay.Reply.refusal("", error)
        writer.write(await _framed(reply))


async def _framed(reply: relay.Reply) -> bytes:
    size = reply.update.size() if reply.update else 0
    return frame(await off_loop(partial(relay.pack_replies, [reply]), size))
