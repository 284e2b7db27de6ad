"""Calls to the models that hold an engine, which go by the relay."""

import asyncio
import itertools
import json
import secrets
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from functools import partial

from tritonclient.grpc import service_pb2

from ..api.errors import RequestError, unavailable
from ..api.output import Update
from ..api.request import Request
from ..concurrency import Turns, off_loop
from ..contracts import relay
from ..contracts.status import OUTPUT, EngineStatus, unpack_status
from .mailbox import KEEP_ALIVE_SECONDS, Mailbox
from .stub_watch import StubWatch
from .triton import CALL_SECONDS, Triton

_STOP_AGAIN_SECONDS = 0.5


def _of_another_release(model: str) -> RequestError:
    remedy = "run `triton-lm upgrade` on its repository, with this gateway's release"
    return unavailable(f"the model {model!r} is of another release; {remedy}")


class Engines:
    def __init__(self, triton: Triton) -> None:
        self.stubs = StubWatch(partial(self._ask, verb=relay.HEALTH))
        self._triton = triton
        self._session = secrets.token_hex(16)
        self._tickets = map(str, itertools.count())
        self._mailboxes: dict[str, Mailbox] = {}  # by ticket
        self._turns = Turns()
        self._tasks: set[asyncio.Task[None]] = set()

    async def loras(self, model: str) -> list[str]:
        (answer,) = await self._ask(model, relay.DESCRIBE)
        return list(json.loads(answer))

    async def status(self, model: str) -> EngineStatus:
        (answer,) = await self._ask(model, relay.STATUS)
        return unpack_status(answer)

    async def check(self, model: str, generates: bool) -> None:
        if generates:
            await self._ask(model, relay.DESCRIBE)  # which an engine of an earlier release refuses
        await self._ask(model, relay.HEALTH)

    async def generate(
        self, model: str, requests: list[Request], size: int
    ) -> AsyncGenerator[Update | None, None]:
        """Closing this cancels the call.

        A stream yields None once it has passed its checks, and now and then when it has lasted
        KEEP_ALIVE_SECONDS. So its reader can keep it alive without a timer for each update.
        """
        call = relay.Call(requests, self._session, next(self._tickets))
        payload = await off_loop(partial(relay.pack_call, call), size)
        mailbox = self._mailboxes[call.ticket] = Mailbox()
        receiving = self._start(self._receive(model, payload, mailbox))
        waking = requests[0].stream and self._start(mailbox.keep_waking(KEEP_ALIVE_SECONDS))

        def on_death(error: RequestError) -> None:
            if mailbox.has_stalled():  # or else it is in an instance that lives
                mailbox.give_up(error)
                receiving.cancel()

        try:
            with self.stubs.watching(model, on_death):
                while True:
                    update = await mailbox.take()
                    yield update
                    if update and update.final:
                        return
                    await self._turns.wait()
        except RequestError as error:
            if error.field == relay.PARAMETER and any(request.images for request in requests):
                raise _of_another_release(model) from None  # it cannot read files after the JSON
            raise
        finally:
            del self._mailboxes[call.ticket]
            if waking:
                waking.cancel()
            # Triton 2.51 cannot unload a model whose finished stream was cancelled.
            if not mailbox.has_ended and requests[0].stream:
                self._start(self._stop(model, call._replace(requests=[]), receiving))
            elif not mailbox.has_ended:
                receiving.cancel()

    async def _receive(self, model: str, payload: bytes, own: Mailbox) -> None:
        """Read one call's responses. Those of a stream also carry other streams' replies."""
        try:
            async with aclosing(self._call(model, relay.RUN, payload, None)) as responses:
                async for data in responses:
                    for reply in await off_loop(partial(relay.unpack_replies, data), len(data)):
                        if mailbox := self._mailboxes.get(reply.ticket) if reply.ticket else own:
                            mailbox.put(reply)
        except RequestError as error:
            own.fail(error)
        finally:  # its last updates may still be on another stream, but not for long
            if not own.has_ended:
                lost = unavailable("Triton ended the answer early")
                asyncio.get_running_loop().call_later(CALL_SECONDS, own.fail, lost)

    async def _stop(self, model: str, name: relay.Call, receiving: asyncio.Task[None]) -> None:
        """Cancelling a stream through gRPC would lose the replies that it carries for others.

        A stop can overtake the call that it is for, so it is repeated until that has ended.
        Triton takes none while it drains, so the stream is cancelled then, once no client is left.
        """
        while not receiving.done():
            is_refused = False
            try:
                await self._ask(model, relay.STOP, relay.pack_call(name))
            except RequestError:
                is_refused = True
            await asyncio.wait([receiving], timeout=_STOP_AGAIN_SECONDS)
            if is_refused and not self._mailboxes:
                receiving.cancel()

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop itself keeps only a weak reference
        task.add_done_callback(self._tasks.discard)
        return task

    async def _ask(self, model: str, verb: str, payload: bytes = b"") -> list[bytes]:
        return [data async for data in self._call(model, verb, payload, CALL_SECONDS)]

    async def _call(
        self, model: str, verb: str, payload: bytes, timeout: float | None
    ) -> AsyncGenerator[bytes, None]:
        request = service_pb2.ModelInferRequest(model_name=model)
        request.parameters[relay.PARAMETER].string_param = verb
        request.inputs.add(name="text_input", datatype="BYTES", shape=[1, 1])
        request.raw_input_contents.append(len(payload).to_bytes(4, "little") + payload)
        if verb == relay.STATUS:
            request.outputs.add(name=OUTPUT)
        elif verb != relay.HEALTH:  # which also goes to models without this output
            request.outputs.add(name="text_output")
        failure = ""
        async with aclosing(self._triton.stream(request, timeout)) as responses:
            async for response in responses:
                failure = failure or response.error_message
                for data in response.infer_response.raw_output_contents:
                    yield data if verb == relay.STATUS else data[4:]  # a string's length is first
        if failure.startswith(f"{relay.PARAMETER}: "):  # it does not know the verb
            raise _of_another_release(model)
        if failure:
            raise unavailable(failure)
