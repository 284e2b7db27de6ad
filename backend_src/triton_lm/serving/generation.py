"""Answers the requests to a model that generates: its clients' tensors, and relayed calls."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from ..api.errors import RequestError
from ..api.output import Send, Update
from ..api.request import Request
from ..api.rules import choice
from ..concurrency import Turns, off_loop
from ..contracts import relay
from ..contracts.base import Arrays, Contract, Decoded, Message
from ..contracts.pooling import refuse_pooling_inputs
from ..frontend.stats import Stats
from .calls import Call
from .handler import Handler
from .sessions import open_stream, text_tensor
from .stopping import Stopper

_read_verb = choice(relay.RUN, relay.STOP, relay.DESCRIBE, relay.HEALTH, relay.STATUS)


class Source(Protocol):
    """Where a model's answers come from: its own engine, or another model's."""

    async def generate(self, requests: list[Request], send: Send) -> Update:
        """Returns the last update, or raises RequestError. Cancelling it stops the work."""

    def is_ready(self) -> bool:
        """Whether a request could be served now. It never waits, and any thread may ask."""


class GenerationHandler(Handler):
    def __init__(
        self,
        contract: Contract,
        source: Source,
        stopper: Stopper,
        check_health: Callable[[], Awaitable[None]],
        is_decoupled: bool,
        stats: Stats | None = None,
        get_status: Callable[[], Awaitable[Arrays]] | None = None,
        lora_names: Callable[[], Awaitable[list[str]]] | None = None,
    ) -> None:
        super().__init__(contract, source.is_ready, stopper.open_calls, stats)
        self._contract = contract
        self._source = source
        self._stopper = stopper
        self._check_health = check_health
        self._get_status = get_status
        self._is_decoupled = is_decoupled
        self._lora_names = lora_names
        self._turns = Turns()

    async def _respond(self, call: Call, message: Message) -> None:
        if relay.PARAMETER in message.parameters:
            await self._answer_relayed(call, message)
        else:
            refuse_pooling_inputs(message)
            await self._answer_client(call, message)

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
        return self._contract.arrays(decoded.encode(update.grid), named)

    async def _answer_relayed(self, call: Call, message: Message) -> None:
        verb = _read_verb(relay.PARAMETER, message.parameters[relay.PARAMETER])
        call.is_counted = verb == relay.RUN
        call.name = ""
        if verb == relay.HEALTH:  # a failure is Triton's own error, so that `curl --fail` works
            await self._check_health()
            call.finish(text_tensor(b"ok"))
        elif verb == relay.DESCRIBE:
            names = await self._lora_names() if self._lora_names else []
            call.finish(text_tensor(json.dumps(names).encode()))
        elif verb == relay.STATUS:
            if not self._get_status:
                raise RequestError(relay.PARAMETER, "only a model with an engine has a status")
            call.finish(await self._get_status())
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

    async def _generate(self, requests: list[Request], send: Send) -> Update:
        if requests[0].stream and not self._is_decoupled:
            raise RequestError("stream", "must be false: this model is not decoupled")
        return await self._source.generate(requests, send)


def _name_of(relayed: relay.Call) -> str:
    """No client's request id can have a null character."""
    return f"\0{relayed.session} {relayed.ticket}"


def _has_text(update: Update) -> bool:
    outputs = (output for row in update.grid for output in row)
    return any(output.text or output.reasoning or output.tool_calls for output in outputs)
