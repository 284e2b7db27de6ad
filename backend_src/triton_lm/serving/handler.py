"""Answers Triton's requests. Each is one task, and gets exactly one final response."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from ..api.errors import RequestError, as_request_error, cancelled, unavailable
from ..api.output import Send, Update
from ..api.request import Request
from ..api.rules import choice
from ..concurrency import SMALL, Turns, off_loop
from ..contracts import relay
from ..contracts.base import Arrays, Contract, Decoded, Message
from ..frontend.stats import Stats
from .calls import Call, read_message, watch_for_cancellations
from .sessions import open_stream, refusal, text_tensor
from .stopping import Stopper

T = TypeVar("T")

_MAX_UNREAD_BYTES = 256 << 20  # of large requests that wait to be parsed
_read_verb = choice(relay.RUN, relay.STOP, relay.DESCRIBE, relay.HEALTH)


class Source(Protocol):
    """Where a model's answers come from: its own engine, or another model's."""

    async def generate(self, requests: list[Request], send: Send) -> Update:
        """Returns the last update, or raises RequestError. Cancelling it stops the work."""

    def is_ready(self) -> bool:
        """Whether a request could be served now. It never waits, and any thread may ask."""


class Handler:
    def __init__(
        self,
        contract: Contract,
        source: Source,
        stopper: Stopper,
        check_health: Callable[[], Awaitable[None]],
        is_decoupled: bool,
        stats: Stats | None = None,
        loras: Sequence[str] = (),
    ) -> None:
        self._contract = contract
        self.source = source
        self._stopper = stopper
        self._check_health = check_health
        self._stats = stats
        self._is_decoupled = is_decoupled
        self._loras = loras
        self._open_calls = stopper.open_calls
        self._turns = Turns()
        self._unread_bytes = 0
        self._watcher = asyncio.create_task(watch_for_cancellations(self._open_calls))

    def take(self, request: Any) -> Coroutine[None, None, None]:
        """On Triton's thread. Returns the rest of the work, for the event loop."""
        call = Call(request)
        try:
            return self._answer(call, read_message(request, self._contract))
        except Exception as error:
            return self._answer(call, error)

    async def _answer(self, call: Call, message: Message | Exception) -> None:
        call.task = asyncio.current_task()
        self._open_calls[call] = None
        try:
            if isinstance(message, Exception):
                raise message
            if relay.PARAMETER in message.parameters:
                await self._answer_relayed(call, message)
            else:
                await self._answer_client(call, message)
            self._count(call, "success")
        except BaseException as cause:  # a cancellation, or a panic in a library written in Rust
            error = _ending_for(call, cause)
            call.finish(error if call.ticket is None else refusal(call.ticket, error))
            self._count(call, error.outcome)
        finally:
            del self._open_calls[call]

    async def close(self) -> None:
        """Triton has drained its requests by now, unless it was told to drop an instance."""
        self._watcher.cancel()
        for call in self._open_calls:
            call.interrupt(unavailable("the model is unloading"))
        while self._open_calls:
            await asyncio.sleep(0.01)

    async def _answer_client(self, call: Call, message: Message) -> None:
        decoded = await self._parse(partial(self._contract.decode, message), message.size())
        if not decoded.requests:
            call.is_counted = False
            await self._stopper.stop_by_id(call)
            call.finish(None)
            return
        held: Update | None = None  # what a client that only reads text has not been sent

        async def render(update: Update) -> Arrays:
            work = partial(self._render, decoded, message.named_outputs, update)
            return await off_loop(work, update.size())

        async def send(update: Update | None) -> None:
            nonlocal held
            if update is None:
                return
            held = update.after(held) if held else update
            if decoded.text_only and not _has_text(held):
                return
            call.send(await render(held))
            held = None
            await self._turns.wait()

        try:
            last = await self._generate(decoded.requests, send)
        except RequestError as error:
            raise error.renamed(decoded.names) from None
        call.finish(await render(last.after(held) if held else last))

    def _render(self, decoded: Decoded, named: frozenset[str], update: Update) -> Arrays:
        values = decoded.encode(update.grid)
        if named:
            values = {name: value for name, value in values.items() if name in named}
        return self._contract.arrays(values)

    async def _answer_relayed(self, call: Call, message: Message) -> None:
        verb = _read_verb(relay.PARAMETER, message.parameters[relay.PARAMETER])
        call.is_counted = verb == relay.RUN
        call.name = ""
        if verb == relay.HEALTH:  # a failure is Triton's own error, so that `curl --fail` works
            await self._check_health()
            call.finish(text_tensor(b"ok"))
        elif verb == relay.DESCRIBE:
            call.finish(text_tensor(json.dumps(self._loras).encode()))
        elif verb == relay.STOP:
            await self._stopper.stop(_name_of(await self._unpack(message)))
            call.finish(None)
        else:
            await self._run_relayed(call, message)

    async def _run_relayed(self, call: Call, message: Message) -> None:
        call.ticket = ""  # until the call has been read
        relayed = await self._unpack(message)
        if not relayed.requests:
            raise RequestError(relay.PARAMETER, "has no requests")
        call.ticket = relayed.ticket
        call.name = _name_of(relayed)
        with open_stream(call, relayed) as stream:
            await stream.finish(await self._generate(relayed.requests, stream.send))

    async def _unpack(self, message: Message) -> relay.Call:
        payload = message.tensors.get("text_input")
        if payload is None or payload.size != 1:
            raise RequestError("text_input", "must hold one relayed call")
        return await self._parse(partial(relay.unpack_call, payload.item()), message.size())

    async def _parse(self, work: Callable[[], T], size: int) -> T:
        if size > SMALL and self._unread_bytes and self._unread_bytes + size > _MAX_UNREAD_BYTES:
            problem = f"{_MAX_UNREAD_BYTES >> 20} MiB of requests wait to be read; retry later"
            raise RequestError("max_queue", f"the queue is full: {problem}", "UNAVAILABLE")
        self._unread_bytes += size
        try:
            return await off_loop(work, size)
        finally:
            self._unread_bytes -= size

    async def _generate(self, requests: list[Request], send: Send) -> Update:
        if requests[0].stream and not self._is_decoupled:
            raise RequestError("stream", "must be false: this model is not decoupled")
        return await self.source.generate(requests, send)

    def _count(self, call: Call, outcome: str) -> None:
        if self._stats and call.is_counted:
            self._stats.end_request(outcome, time.monotonic() - call.arrival)


def _ending_for(call: Call, cause: BaseException) -> RequestError:
    if isinstance(cause, asyncio.CancelledError):
        return call.interruption or cancelled()
    return as_request_error(cause)


def _name_of(relayed: relay.Call) -> str:
    """No client's request id can have a null character."""
    return f"\0{relayed.session} {relayed.ticket}"


def _has_text(update: Update) -> bool:
    outputs = (output for row in update.grid for output in row)
    return any(output.text or output.reasoning or output.tool_calls for output in outputs)
