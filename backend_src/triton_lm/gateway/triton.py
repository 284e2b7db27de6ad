"""The gateway's connection to Triton."""

import asyncio
import re
import secrets
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any

import grpc
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from ..api.errors import Code, RequestError, unavailable
from ..concurrency import off_loop
from ..contracts import native
from ..contracts.base import Arrays, size_of
from ..tracing import is_tracing
from .observing.record import current_record
from .tls import Tls

CALL_SECONDS = 10  # for a question that waits in no queue
_GRACE_SECONDS = 0.5
_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # Ends the calls to a machine that has vanished. Triton allows a ping every five minutes.
    ("grpc.keepalive_time_ms", 330_000),
    ("grpc.initial_reconnect_backoff_ms", 100),  # notice soon that Triton is back
    ("grpc.max_reconnect_backoff_ms", 100),
]
_CODES: dict[grpc.StatusCode, Code] = {
    grpc.StatusCode.INVALID_ARGUMENT: "INVALID_ARG",
    grpc.StatusCode.UNAVAILABLE: "UNAVAILABLE",
    grpc.StatusCode.NOT_FOUND: "UNAVAILABLE",  # it has just been unloaded
}
# Our models' errors begin with the field, and each ensemble on the way puts its name before that.
_FAILURE = re.compile(r"(?:in ensemble '[^']*', )*(?:([a-z_]+): )?(.*)")
_CODES_BY_FIELD: dict[str, Code] = {  # for a stream, whose errors have no code
    **dict.fromkeys((tensor.name for tensor in native.INPUTS), "INVALID_ARG"),
    **dict.fromkeys(("max_queue", "timeout_seconds"), "UNAVAILABLE"),
}


def _channel(target: str, tls: Tls | None) -> grpc.aio.Channel:
    if tls is None:
        return grpc.aio.insecure_channel(target, _OPTIONS)
    credentials = grpc.ssl_channel_credentials(tls.root_cert, tls.client_key, tls.client_cert)
    name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
    return grpc.aio.secure_channel(target, credentials, [*_OPTIONS, *name])


def _infer_request(model: str, tensors: Arrays, outputs: Iterable[str]) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, array in tensors.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        is_text = array.dtype == object and array.size
        data = serialize_byte_tensor(array).item() if is_text else array.tobytes()
        request.raw_input_contents.append(data)
    for name in outputs:
        request.outputs.add(name=name)
    return request


def _label(request: Any) -> list[tuple[str, str]]:
    """Gives it the id and the trace context of the client's request. Returns gRPC's metadata."""
    record = current_record.get(None)
    if record is None:
        return []
    # Some models stop a request by its id, so no client may choose or guess all of it.
    request.id = f"{record.id}#{secrets.token_hex(8)}"
    if is_tracing():  # the metadata reaches only Triton's own tracer, and parameters the model
        for name, value in record.trace.items():
            request.parameters[name].string_param = value
    return list(record.trace.items())


def _tensors_of(response: Any) -> Arrays:
    result = InferResult(response)
    return {output.name: result.as_numpy(output.name) for output in response.outputs}


def _model_error(message: str, code: Code | None = None) -> RequestError:
    """The first line of what a model has said through Triton. Other lines may be a traceback."""
    field, problem = _FAILURE.findall(message)[0]
    code = code or _CODES_BY_FIELD.get(field, "INTERNAL")
    if code == "INVALID_ARG" and "exceed the context" in problem:
        code = "TOO_LONG"
    return RequestError(field, problem, code)


def _hand_over(response: Any, take: Callable[[Arrays], None]) -> RequestError | None:
    if response.error_message:
        return _model_error(response.error_message)
    try:
        take(_tensors_of(response.infer_response))
    except RequestError as error:
        return error
    return None


class Triton:
    def __init__(self, target: str, tls: Tls | None = None) -> None:
        self.num_failures = 0  # of calls to models. After one, a model may be gone
        self._target = target
        self._channel = _channel(target, tls)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    async def close(self) -> None:
        await self._channel.close()

    async def configs(self) -> dict[str, Any]:
        """Those of the loaded models, by name."""
        configs = {}
        with self._reachable():
            ask = service_pb2.RepositoryIndexRequest(ready=True)
            index = await self._stub.RepositoryIndex(ask, timeout=CALL_SECONDS)
            for name in dict.fromkeys(model.name for model in index.models):  # one per version
                ask = service_pb2.ModelConfigRequest(name=name)
                configs[name] = (await self._stub.ModelConfig(ask, timeout=CALL_SECONDS)).config
        return configs

    async def infer(self, model: str, tensors: Arrays, outputs: Iterable[str] = ()) -> Arrays:
        """One call to a model that is not decoupled. Cancelling this cancels the call.

        Strings go in as objects, either str or bytes, and come back as bytes.
        """
        size = sum(map(size_of, tensors.values()))
        request = await off_loop(partial(_infer_request, model, tensors, outputs), size)
        try:
            response = await self._stub.ModelInfer(request, metadata=_label(request))
        except grpc.aio.AioRpcError as error:
            self.num_failures += 1
            raise _model_error(error.details(), _CODES.get(error.code(), "INTERNAL")) from None
        return await off_loop(partial(_tensors_of, response), response.ByteSize())

    async def infer_decoupled(
        self, model: str, tensors: Arrays, outputs: Iterable[str], take: Callable[[Arrays], None]
    ) -> None:
        """As `infer`, for a decoupled model. `take` gets each of its responses.

        Triton 2.51 cannot unload a model whose finished stream was cancelled. So a stream that
        is given up has a moment to end by itself.
        """
        size = sum(map(size_of, tensors.values()))
        request = await off_loop(partial(_infer_request, model, tensors, outputs), size)
        reading = asyncio.create_task(self._read_to_end(request, take))
        try:
            failure = await asyncio.shield(reading)
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, reading.cancel)
            raise
        if failure:
            raise failure

    async def _read_to_end(
        self, request: Any, take: Callable[[Arrays], None]
    ) -> RequestError | None:
        """Returns the first failure, after which nothing more is taken."""
        failure = None
        try:
            async with aclosing(self.stream(request)) as responses:
                async for response in responses:
                    failure = failure or _hand_over(response, take)
        except RequestError as error:
            return failure or error
        return failure

    async def stream(self, request: Any, timeout: float | None = None) -> AsyncGenerator[Any, None]:
        """The responses to one request, with its errors among them. Closing this cancels it."""
        metadata = _label(request)
        call = self._stub.ModelStreamInfer(iter([request]), timeout=timeout, metadata=metadata)
        try:
            with self._reachable():
                async for response in call:
                    self.num_failures += bool(response.error_message)
                    yield response
        finally:
            call.cancel()

    @contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            problem = f"Triton at {self._target} is not available: {error.details()}"
            raise unavailable(problem) from None
