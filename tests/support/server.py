"""A real tritonserver, and clients for each of its routes."""

import json
import queue
import re
import time
import urllib.error
import urllib.request
from collections import namedtuple
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import psutil
import tritonclient.grpc as grpc
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from benchmarks.common import free_ports
from tests.support.forking import caching_imports, forking
from triton_lm.cli.main import main
from triton_lm.cli.process import Address, run_server
from triton_lm.processes import ENGINE_PROCESS

# Without it Triton starts each stub twice. The tests of `triton-lm serve` go without it.
_NO_AUTO_COMPLETE = "--disable-auto-complete-config"


def build(repository, *arguments):
    assert main(["build", *map(str, arguments), "--output", str(repository)]) == 0


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} in a reply")

    return json.loads(data.decode() if isinstance(data, bytes) else data, parse_constant=refuse)


def post(url, body, headers=None):
    """The status and the decoded body. `body` is JSON-encoded unless it is bytes or None."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        response = urllib.request.urlopen(
            urllib.request.Request(url, data, headers or {}), timeout=300
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, strict_json(response.read() or b"null")


@contextmanager
def serving(repository, *extra, forked=False):
    """With `forked`, the engines come from the fork server."""
    log = repository.with_name(f"{repository.name}.log")
    address = Address("127.0.0.1", *free_ports(3))
    with log.open("w") as file, ExitStack() as stack:
        with forking() if forked else caching_imports():
            flags = [_NO_AUTO_COMPLETE, *extra]
            server = stack.enter_context(run_server(repository, address, flags, file))
        yield Client(address, server.process.pid, log)


Declared = namedtuple("Declared", "name datatype shape")
Metadata = namedtuple("Metadata", "inputs outputs")


def _declared(tensors):
    return [Declared(tensor.name, tensor.datatype, list(tensor.shape)) for tensor in tensors]


class Client:
    def __init__(self, address, pid=None, log=None):
        self.address, self.pid, self.log = address, pid, log
        self.target = address.target(address.grpc_port)
        self.grpc = grpc.InferenceServerClient(self.target)
        self._metadata, self._idle_clients = {}, queue.SimpleQueue()

    def post(self, model, body, route="generate"):
        return post(f"{self.address.url}/v2/models/{model}/{route}", body)

    def generate(self, model, **body):
        status, reply = self.post(model, body)
        assert status == 200, reply
        assert "error" not in reply, reply
        return reply

    def refusal(self, model, **body):
        status, reply = self.post(model, body)
        assert status == 400, reply
        return reply["error"]

    def events(self, model, **body):
        """The chunks of /generate_stream. Closing the generator disconnects."""
        url = f"{self.address.url}/v2/models/{model}/generate_stream"
        with urllib.request.urlopen(url, json.dumps(body).encode(), timeout=300) as response:
            for line in response:
                if line.startswith(b"data: "):
                    yield strict_json(line[6:])

    def metadata(self, model):
        """Plain values, since threads that iterate over one protobuf message can corrupt it."""
        if model not in self._metadata:
            found = self.grpc.get_model_metadata(model)
            self._metadata[model] = Metadata(_declared(found.inputs), _declared(found.outputs))
        return self._metadata[model]

    def tensors(self, model, values):
        """Arrays go as they are. Other values get the declared dtype and rank, as one row."""
        declared = {tensor.name: tensor for tensor in self.metadata(model).inputs}
        inputs = []
        for name, value in values.items():
            if not isinstance(value, np.ndarray):
                dtype, rank = triton_to_np_dtype(declared[name].datatype), len(declared[name].shape)
                value = np.array(value, dtype, ndmin=rank)
            inputs.append(grpc.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)))
            inputs[-1].set_data_from_numpy(value)
        return inputs

    def arrays(self, model, result):
        """A response's outputs, each checked against the model's metadata."""
        if len(result.get_response().outputs) > len(self.metadata(model).outputs):
            self._metadata.pop(model, None)  # it has been upgraded
        declared = {tensor.name: tensor for tensor in self.metadata(model).outputs}
        arrays = {}
        for output in result.get_response().outputs:
            expected = declared[output.name]
            assert output.datatype == expected.datatype, output.name
            sizes = zip(output.shape, expected.shape, strict=True)
            assert all(wanted in (-1, size) for size, wanted in sizes), output.name
            array = result.as_numpy(output.name)
            arrays[output.name] = (
                np.vectorize(bytes.decode, [object])(array) if output.datatype == "BYTES" else array
            )
        return arrays

    def infer(self, model, outputs=(), **values):
        named = [grpc.InferRequestedOutput(name) for name in outputs] or None
        return self.arrays(
            model, self.grpc.infer(model, self.tensors(model, values), outputs=named)
        )

    @contextmanager
    def _idle_client(self):
        """A client has one stream at a time. Reusing it spares a soak a thousand gRPC channels."""
        try:
            client = self._idle_clients.get_nowait()
        except queue.Empty:
            client = grpc.InferenceServerClient(self.target)
        try:
            yield client
        finally:
            self._idle_clients.put(client)

    def stream(self, model, outputs=(), parameters=None, **values):
        """The responses on a gRPC stream. Closing the generator cancels."""
        named = [grpc.InferRequestedOutput(name) for name in outputs] or None
        results = queue.SimpleQueue()
        with self._idle_client() as client:
            client.start_stream(lambda result, error: results.put(error or result))
            cancel = False
            try:
                client.async_stream_infer(
                    model,
                    self.tensors(model, values),
                    outputs=named,
                    parameters=parameters,
                    enable_empty_final_response=True,
                )
                while True:
                    result = results.get(timeout=300)
                    if isinstance(result, Exception):
                        raise result
                    if result.get_response().outputs:
                        yield self.arrays(model, result)
                    if result.get_response().parameters["triton_final_response"].bool_param:
                        return
            except GeneratorExit:
                cancel = True
                raise
            finally:
                client.stop_stream(cancel_requests=cancel)

    def series(self, name, model, **labels):
        """The values of all series that have these labels."""
        url = f"http://{self.address.target(self.address.metrics_port)}/metrics"
        with urllib.request.urlopen(url) as response:
            lines = re.findall(
                rf"^triton_lm_{name}\{{(.*)\}} (\S+)$", response.read().decode(), re.M
            )
        wanted = [f'{key}="{value}"' for key, value in {"model": model, **labels}.items()]
        return [float(value) for found, value in lines if all(each in found for each in wanted)]

    def metric(self, name, model, **labels):
        (value,) = self.series(name, model, **labels)
        return value

    def has_metrics(self, model):
        return bool(self.series("requests_total", model, outcome="error"))  # the last to appear

    def wait_until_idle(self, model):
        time.sleep(0.6)  # two exports of the metrics
        gauges = ("requests_running", "requests_waiting", "kv_cache_usage")
        eventually(lambda: not any(self.metric(name, model) for name in gauges))

    def stubs(self, model, version=1):
        found = []
        for child in psutil.Process(self.pid).children():
            with suppress(psutil.NoSuchProcess):  # it has just been unloaded
                found += [child] * (f"/{model}/{version}/model.py" in " ".join(child.cmdline()))
        return found

    def engine_of(self, model):
        """The engine's process, of a model with one instance."""
        (stub,) = self.stubs(model)
        (engine,) = [child for child in stub.children() if child.name() == ENGINE_PROCESS]
        return engine
