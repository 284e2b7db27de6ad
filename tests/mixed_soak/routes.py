"""A cheap client. Each function sends a request, checks that it ends once, and gives its answer."""

import json
from contextlib import aclosing, asynccontextmanager

import aiohttp
import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc


class Failed(Exception):
    """The request ended properly, with an error."""

    def __init__(self, message, is_invalid=False):
        super().__init__(message)
        self.is_invalid = is_invalid


@asynccontextmanager
async def connected(target):
    # The gateway closes a connection that has been idle for five seconds.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
    async with (
        aiohttp.ClientSession(connector=connector) as http,
        grpc.aio.insecure_channel(target) as channel,
    ):
        yield Client(http, service_pb2_grpc.GRPCInferenceServiceStub(channel))


def grpc_request(server, model, values, outputs):
    request = service_pb2.ModelInferRequest(model_name=model)
    for tensor in server.tensors(model, values):
        request.inputs.append(tensor._get_tensor())
        request.raw_input_contents.append(tensor._get_content())
    for name in outputs:
        request.outputs.add(name=name)
    request.parameters["triton_enable_empty_final_response"].bool_param = True
    return request


class Client:
    def __init__(self, http, stub):
        self._http = http
        self._stub = stub

    @asynccontextmanager
    async def _posted(self, url, body, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        async with self._http.post(url, json=body, headers=headers) as response:
            if response.status != 200:
                message = f"{response.status} {await response.text()}"
                raise Failed(message, is_invalid=response.status in (400, 401))
            yield response

    async def whole(self, url, body, key, read):
        async with self._posted(url, body, key) as response:
            reply = json.loads(await response.read())
        if reply.get("error"):
            raise Failed(str(reply["error"]))
        return read(reply)

    async def streamed(self, url, body, key, read):
        """`read` gives an event's piece of the answer, and whether the event is an ending."""
        async with self._posted(url, body | {"stream": True}, key) as response:
            lines = (await response.read()).splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        errors = [_error_in(event) for event in events]
        parts = [
            ("", True) if error else read(event)
            for event, error in zip(events, errors, strict=True)
        ]
        _require_one_ending([is_ending for _, is_ending in parts])
        if errors[-1]:
            raise Failed(str(errors[-1]))
        return [item for piece, _ in parts for item in piece]

    async def disconnected(self, url, body, key):
        async with self._posted(url, body | {"stream": True}, key) as response:
            await response.content.readline()
            response.close()

    async def infer(self, request):
        try:
            return _numbers(await self._stub.ModelInfer(request))
        except grpc.aio.AioRpcError as error:
            is_invalid = error.code() == grpc.StatusCode.INVALID_ARGUMENT
            raise Failed(error.details(), is_invalid) from None

    async def _responses(self, request):
        call = self._stub.ModelStreamInfer(iter([request]))
        try:
            async for response in call:
                yield response
        finally:
            call.cancel()

    async def stream_infer(self, request):
        responses = [response async for response in self._responses(request)]
        if errors := [each.error_message for each in responses if each.error_message]:
            assert len(errors) == 1, f"it has several errors: {errors}"
            raise Failed(errors[0])
        results = [response.infer_response for response in responses]
        _require_one_ending([it.parameters["triton_final_response"].bool_param for it in results])
        return [number for result in results for number in _numbers(result)]

    async def cancelled(self, request):
        async with aclosing(self._responses(request)) as responses:
            if message := (await anext(responses)).error_message:
                # Triton 2.51 never unloads a model whose stream was cancelled just as it ended.
                async for _ in responses:
                    pass
                raise Failed(message)


def _error_in(event):
    return event if event.get("type") in ("error", "response.failed") else event.get("error")


def _require_one_ending(are_endings):
    assert sum(are_endings) == 1, f"it has {sum(are_endings)} endings"
    assert are_endings[-1], "it goes on after its ending"


def _numbers(result):
    """Of the outputs that were asked for, end to end."""
    numbers = []
    for output, raw in zip(result.outputs, result.raw_output_contents, strict=True):
        numbers += np.frombuffer(raw, {"INT32": "i4", "FP32": "f4"}[output.datatype]).tolist()
    return numbers
