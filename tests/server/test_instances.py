"""Models with two instances, to either of which Triton may give any request."""

import queue
import shutil
from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpc

from tests.support.fragile import DEVICE_ERROR, ENDLESS, Gate, health, save_fragile, set_instances
from tests.support.reference import Reference
from tests.support.server import build, eventually, serving


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("instances")
    checkpoint, repository = save_fragile(folder / "twin", Gate(folder)), folder / "repository"
    flags = ("--trust-remote-code", "--clients=tensorrt-llm", "--kv-cache-memory=256MiB")
    build(repository, checkpoint, *flags)
    for model in ("twin", "ensemble"):
        set_instances(repository / model, 2)
    shutil.copytree(repository / "ensemble/1", repository / "ensemble/2")
    with (repository / "ensemble/config.pbtxt").open("a") as config:
        config.write("version_policy { all {} }")
    # Triton would wait for the instance that the last test kills.
    with serving(repository, "--exit-timeout-secs=1", forked=True) as client:
        assert [len(client.stubs(model)) for model in ("twin", "ensemble")] == [2, 2]
        eventually(lambda: client.has_metrics("twin"))
        yield client


def cancellations(server):
    return server.metric("requests_total", "twin", outcome="cancelled")


def test_forwarded_streams_flow_and_are_cancelled_and_gauges_add_up(twins, tiny):
    expected = Reference(tiny).greedy([7], 20, repetition_penalty=2.0, eos_token_id=None)
    before = cancellations(twins)
    with ExitStack() as stack:
        asked = ENDLESS | {"temperature": 0.0, "repetition_penalty": 2.0, "stream": True}
        streams = [
            stack.enter_context(closing(twins.stream("ensemble", **asked))) for _ in range(6)
        ]
        for stream in streams:
            ids = [i for _ in range(20) for i in next(stream)["output_ids"][0, 0].tolist()]
            assert ids[:20] == expected
        eventually(lambda: twins.metric("requests_running", "twin") == 6)
        assert twins.metric("fallbacks", "twin") == 2 + 2
        assert 0 < twins.metric("kv_cache_usage", "twin") < 1
    eventually(lambda: cancellations(twins) == before + 6)
    twins.wait_until_idle("twin")


def test_a_stop_by_id_reaches_the_instance_that_has_the_request(twins):
    before, results = cancellations(twins), queue.SimpleQueue()
    with grpc.InferenceServerClient(twins.target) as client:
        client.start_stream(lambda result, error: results.put(error))
        for number in range(5):
            inputs = twins.tensors("ensemble", ENDLESS)
            client.async_stream_infer("ensemble", inputs, request_id=str(number))
        eventually(lambda: twins.metric("requests_running", "twin") == 5)
        for number in (0, 2, 4, 1, 3):
            inputs = twins.tensors("ensemble", {"stop": np.array([[True]])})
            client.async_stream_infer("ensemble", inputs, request_id=str(number))
        eventually(lambda: cancellations(twins) == before + 5)
    twins.wait_until_idle("twin")


@pytest.mark.parametrize("count", [2, 3])  # three cannot all be on different instances
def test_a_stop_that_fits_several_requests_is_refused(twins, count):
    before, errors = cancellations(twins), queue.SimpleQueue()
    endless, stop = (twins.tensors("ensemble", v) for v in (ENDLESS, {"stop": np.array([[True]])}))
    with ExitStack() as stack:
        first, *others = [grpc.InferenceServerClient(twins.target) for _ in range(count)]
        for client in (first, *others):
            stack.callback(client.stop_stream, cancel_requests=True)
            client.start_stream(lambda result, error: errors.put(str(error)))
            client.async_stream_infer("ensemble", endless, request_id="1")
        eventually(lambda: twins.metric("requests_running", "twin") == count)
        for _ in range(2):  # one for each instance
            first.async_stream_infer("ensemble", stop, request_id="1")
            assert f"{count} running requests have the id '1'" in errors.get(timeout=60)
        first.async_stream_infer("ensemble", stop)
        assert "stop: needs the id" in errors.get(timeout=60)
        tokens = twins.metric("generated_tokens_total", "twin")
        eventually(lambda: twins.metric("generated_tokens_total", "twin") > tokens + 99)
        assert cancellations(twins) == before

        for client in others:
            client.stop_stream(cancel_requests=True)
        eventually(lambda: cancellations(twins) == before + count - 1)
        first.async_stream_infer("ensemble", stop, request_id="1")
        eventually(lambda: cancellations(twins) == before + count)
    twins.wait_until_idle("twin")


def test_a_stop_by_id_spares_the_requests_of_another_version(twins):
    before, stop = cancellations(twins), {"stop": np.array([[True]])}
    with grpc.InferenceServerClient(twins.target) as client:

        def send(version, values):
            inputs = twins.tensors("ensemble", values)
            client.async_stream_infer("ensemble", inputs, model_version=version, request_id="same")

        client.start_stream(lambda result, error: None)
        send("1", ENDLESS)
        send("2", ENDLESS)
        eventually(lambda: twins.metric("requests_running", "twin") == 2)
        send("2", stop)
        eventually(lambda: cancellations(twins) > before)
        tokens = twins.metric("generated_tokens_total", "twin")
        eventually(lambda: twins.metric("generated_tokens_total", "twin") > tokens + 99)
        assert cancellations(twins) == before + 1
        send("1", stop)
        eventually(lambda: cancellations(twins) == before + 2)
    twins.wait_until_idle("twin")


def test_health_reports_a_failed_instance_whichever_one_is_asked(twins):
    assert [health(twins, "twin") for _ in range(4)] == [""] * 4
    assert "the engine has failed" in twins.refusal("twin", input_ids=DEVICE_ERROR)
    for _ in range(8):
        assert "instance twin_0_" in (error := health(twins, "twin"))
        assert "the engine has failed" in error


def test_health_reports_a_dead_instance_whichever_one_is_asked(twins):
    stub = twins.stubs("twin")[0]
    stub.kill()  # which only begins its end: its socket closes with its last thread
    eventually(lambda: stub.status() == psutil.STATUS_ZOMBIE and stub.num_threads() == 1)
    errors = [health(twins, "twin") for _ in range(4)]
    assert all(errors)
    assert any("an instance's process has died" in error for error in errors)
