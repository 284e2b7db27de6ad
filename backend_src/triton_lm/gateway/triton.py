"""The gateway's connection to Triton."""

import json
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from ..api.errors import RequestError
from ..api.loras import lora_names
from ..api.output import Update
from ..api.stamp import holds_engine
from ..contracts import relay
from .threads import off_loop
from .tls import Tls

_LIST_SECONDS = 5  # how long a list of models is trusted
_CALL_SECONDS = 10
_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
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
    return [it if uses[it.name] == 1 else it._replace(name=it.full_name) for it in every]


def _channel(target: str, tls: Tls | None) -> grpc.aio.Channel:
    if tls is None:
        return grpc.aio.insecure_channel(target, _OPTIONS)
    credentials = grpc.ssl_channel_credentials(tls.root_cert, tls.client_key, tls.client_cert)
    name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
    return grpc.aio.secure_channel(target, credentials, [*_OPTIONS, *name])


class Triton:
    def __init__(self, target: str, tls: Tls | None = None) -> None:
        self._target = target
        self._channel = _channel(target, tls)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._models: list[Served] = []
        self._listed = -float(_LIST_SECONDS)

    async def close(self) -> None:
        await self._channel.close()

    async def models(self, fresh: bool = False) -> list[Served]:
        """The loaded models that hold an engine, each followed by its LoRAs."""
        if fresh or not self._models or time.monotonic() - self._listed > _LIST_SECONDS:
            loras = {}
            with self._reachable():
                ask = service_pb2.RepositoryIndexRequest(ready=True)
                index = await self._stub.RepositoryIndex(ask, timeout=_CALL_SECONDS)
                for name in dict.fromkeys(each.name for each in index.models):  # one per version
                    ask = service_pb2.ModelConfigRequest(name=name)
                    config = (await self._stub.ModelConfig(ask, timeout=_CALL_SECONDS)).config
                    if holds_engine(config.parameters):
                        loras[name] = lora_names(config.parameters)
                        newest = max(int(m.version) for m in index.models if m.name == name)
                        if newest != 1 or config.version_policy.latest.num_versions != 1:
                            loras[name] = await self._own_loras(name, loras[name])
            self._models, self._listed = _served(loras), time.monotonic()
        return self._models

    async def _own_loras(self, model: str, configured: list[str]) -> list[str]:
        """A version that was stamped beside others has LoRAs that config.pbtxt does not name."""
        names = configured
        with suppress(RequestError, ValueError):
            calling = self._call(model, relay.HEALTH, relay.LIST_LORAS, _CALL_SECONDS)
            (answer,) = [data async for data in calling]
            names = json.loads(answer)
        return names

    async def check(self, model: str) -> None:
        async for _ in self._call(model, relay.HEALTH, b"", _CALL_SECONDS):
            pass

    async def generate(self, model: str, call: bytes) -> AsyncGenerator[Update | None, None]:
        """Yields None once the engine has accepted the packed call. Closing this cancels it."""
        ending: Update | RequestError = RequestError(
            "", "Triton ended the answer early", "UNAVAILABLE"
        )
        replies = self._call(model, relay.GENERATE, call, None)
        # Read to the end: Triton 2.51 cannot unload a model whose finished stream was cancelled.
        async with aclosing(replies):
            async for data in replies:
                reply = await off_loop(partial(relay.unpack_reply, data), len(data))
                if isinstance(reply, RequestError) or (reply and reply.final):
                    ending = reply
                else:
                    yield reply
        if isinstance(ending, RequestError):
            raise ending
        yield ending

    async def _call(
        self, model: str, verb: str, payload: bytes, timeout: float | None
    ) -> AsyncGenerator[bytes, None]:
        request = service_pb2.ModelInferRequest(model_name=model)
        request.parameters[relay.PARAMETER].string_param = verb
        request.inputs.add(name="text_input", datatype="BYTES", shape=[1, 1])
        request.raw_input_contents.append(len(payload).to_bytes(4, "little") + payload)
        request.outputs.add(name="text_output")
        call, failure = self._stub.ModelStreamInfer(iter([request]), timeout=timeout), ""
        try:
            with self._reachable():
                async for response in call:
                    failure = failure or response.error_message
                    for data in response.infer_response.raw_output_contents:
                        yield data[4:]
        finally:
            call.cancel()
        if failure:
            self._models = []  # the model may have been unloaded
            raise RequestError("", failure, "UNAVAILABLE")

    @contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            problem = f"Triton at {self._target} is not available: {error.details()}"
            raise RequestError("", problem, "UNAVAILABLE") from None
