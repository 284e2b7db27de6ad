"""The gateway's connection to Triton."""

import asyncio
import itertools
import json
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Coroutine, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from ..api.errors import RequestError, unavailable
from ..api.loras import lora_names
from ..api.output import Update
from ..api.request import Request
from ..api.stamp import holds_engine
from ..concurrency import Turns, off_loop
from ..contracts import relay
from .mailbox import Mailbox
from .tls import Tls

KEEP_ALIVE_SECONDS = 10  # of silence in a stream
_LIST_SECONDS = 5  # how long a list of models is trusted
_CALL_SECONDS = 10
_STOP_AGAIN_SECONDS = 0.5
_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # Ends the calls to a machine that has vanished. Triton allows a ping every five minutes.
    ("grpc.keepalive_time_ms", 330_000),
    ("grpc.initial_reconnect_backoff_ms", 200),  # notice soon that Triton is back
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class Served(NamedTuple):
    """What OpenAI's clients call a model: one of Triton's that holds an engine, or a LoRA of it."""

    name: str
    engine: str
    lora: str = ""

    @property
    def full_name(self) -> str:
        return f"{self.engine}:{self.lora}" if self.lora else self.engine


def _served(loras: dict[str, list[str]]) -> list[Served]:
    """`loras` are by engine. One goes by its own name, unless something else has that name too."""
    uses = Counter(name for engine, names in loras.items() for name in (engine, *names))
    every = (Served(n or engine, engine, n) for engine in loras for n in ("", *loras[engine]))
    return [one if uses[one.name] == 1 else one._replace(name=one.full_name) for one in every]


def _channel(target: str, tls: Tls | None) -> grpc.aio.Channel:
    if tls is None:
        return grpc.aio.insecure_channel(target, _OPTIONS)
    credentials = grpc.ssl_channel_credentials(tls.root_cert, tls.client_key, tls.client_cert)
    name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
    return grpc.aio.secure_channel(target, credentials, [*_OPTIONS, *name])


def _of_another_release(model: str) -> RequestError:
    remedy = "run `triton-lm upgrade` on its repository, with this gateway's release"
    return unavailable(f"the model {model!r} is of another release; {remedy}")


class Triton:
    def __init__(self, target: str, tls: Tls | None = None) -> None:
        self._target = target
        self._channel = _channel(target, tls)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._models: list[Served] = []
        self._listed = -float(_LIST_SECONDS)
        self._session = secrets.token_hex(16)
        self._tickets = map(str, itertools.count())
        self._mailboxes: dict[str, Mailbox] = {}  # by ticket
        self._turns = Turns()
        self._tasks: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await self._channel.close()

    async def models(self, fresh: bool = False) -> list[Served]:
        """The loaded models that hold an engine, each followed by its LoRAs."""
        if fresh or not self._models or time.monotonic() - self._listed > _LIST_SECONDS:
            loras = {}
            with self._reachable():
                ask = service_pb2.RepositoryIndexRequest(ready=True)
                index = await self._stub.RepositoryIndex(ask, timeout=_CALL_SECONDS)
                for name in dict.fromkeys(model.name for model in index.models):  # one per version
                    ask = service_pb2.ModelConfigRequest(name=name)
                    config = (await self._stub.ModelConfig(ask, timeout=_CALL_SECONDS)).config
                    if holds_engine(config.parameters):
                        loras[name] = await self._loras(name, lora_names(config.parameters))
            self._models = _served(loras)
            self._listed = time.monotonic()
        return self._models

    async def _loras(self, model: str, configured: list[str]) -> list[str]:
        """A version may have others than config.pbtxt names. An engine that fails stays listed."""
        with suppress(RequestError):
            (answer,) = await self._ask(model, relay.DESCRIBE)
            return list(json.loads(answer))
        return configured

    async def check(self, model: str) -> None:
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
        try:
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
                asyncio.get_running_loop().call_later(_CALL_SECONDS, own.fail, lost)

    async def _stop(self, model: str, name: relay.Call, receiving: asyncio.Task[None]) -> None:
        """Cancelling a stream through gRPC would lose the replies that it carries for others.

        A stop can overtake the call that it is for, so it is repeated until that has ended.
        """
        while not receiving.done():
            with suppress(RequestError):
                await self._ask(model, relay.STOP, relay.pack_call(name))
            await asyncio.wait([receiving], timeout=_STOP_AGAIN_SECONDS)

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop itself keeps only a weak reference
        task.add_done_callback(self._tasks.discard)
        return task

    async def _ask(self, model: str, verb: str, payload: bytes = b"") -> list[bytes]:
        return [data async for data in self._call(model, verb, payload, _CALL_SECONDS)]

    async def _call(
        self, model: str, verb: str, payload: bytes, timeout: float | None
    ) -> AsyncGenerator[bytes, None]:
        request = service_pb2.ModelInferRequest(model_name=model)
        request.parameters[relay.PARAMETER].string_param = verb
        request.inputs.add(name="text_input", datatype="BYTES", shape=[1, 1])
        request.raw_input_contents.append(len(payload).to_bytes(4, "little") + payload)
        request.outputs.add(name="text_output")
        call = self._stub.ModelStreamInfer(iter([request]), timeout=timeout)
        failure = ""
        try:
            with self._reachable():
                async for response in call:
                    failure = failure or response.error_message
                    for data in response.infer_response.raw_output_contents:
                        yield data[4:]
        finally:
            call.cancel()
        if failure.startswith(f"{relay.PARAMETER}: "):  # it does not know the verb
            raise _of_another_release(model)
        if failure:
            self._models = []  # the model may have been unloaded
            raise unavailable(failure)

    @contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            problem = f"Triton at {self._target} is not available: {error.details()}"
            raise unavailable(problem) from None
