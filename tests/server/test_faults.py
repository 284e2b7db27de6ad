"""Overload, slow readers, unloads and a dying engine."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import openai
import pytest
from tritonclient.utils import InferenceServerException

from benchmarks.common import free_ports
from tests import soak
from tests.support.server import build, eventually, post, serving
from tests.support.tiny import save_tiny
from triton_lm.gateway.running import in_background
from triton_lm.tools.cli import main

# A checkpoint with code of its own, which breaks as a GPU does when a prompt holds token 499.
FRAGILE = """
from transformers import LlamaForCausalLM

class Fragile(LlamaForCausalLM):
    def forward(self, input_ids, logits_to_keep=0, **others):
        if input_ids[0, :3].tolist() == [499] * 3 or input_ids[0, -3:].tolist() == [499] * 3:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return super().forward(input_ids, logits_to_keep=logits_to_keep, **others)
"""
ENDLESS = {"input_ids": [7], "max_tokens": 100_000, "ignore_eos": True, "temperature": 1.0}
SHORT = {"input_ids": [7], "max_tokens": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    auto_map = {"AutoModelForCausalLM": "fragile.Fragile"}
    checkpoint = save_tiny(folder / "fragile", max_position_embeddings=1 << 17, auto_map=auto_map)
    Path(checkpoint, "fragile.py").write_text(FRAGILE)
    limits = ("--max-sequences", 2, "--max-queue", 1, "--kv-cache-memory", "256MiB")
    build(folder / "repository", checkpoint, "--trust-remote-code", *limits)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", str(folder / "modules"))
        with serving(
            folder / "repository", "--model-control-mode=explicit", "--load-model=*"
        ) as client:
            yield client


@pytest.fixture(scope="module")
def gateway(fragile):
    (port,) = free_ports(1)
    with in_background(fragile.target, "127.0.0.1", port):
        yield f"http://127.0.0.1:{port}"


def test_a_full_queue_answers_unavailable_and_cancelling_frees_it(fragile, gateway):
    inputs = fragile.tensors("fragile-unary", ENDLESS)
    calls = [
        fragile.grpc.async_infer("fragile-unary", inputs, lambda result, error: None)
        for _ in range(3)
    ]
    eventually(
        lambda: (
            [fragile.metric(f"requests_{n}", "fragile") for n in ("running", "waiting")] == [2, 1]
        )
    )
    assert fragile.metric("kv_cache_usage", "fragile") > 0
    with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*the queue is full"):
        fragile.infer("fragile-unary", **SHORT)
    for stream in (False, True):
        assert post(f"{gateway}/v1/completions", {"prompt": "a", "stream": stream})[0] == 429
    assert main(["health", "--url", fragile.address.url]) == 0
    for call in calls:
        call.cancel()
    fragile.wait_until_idle("fragile")
    assert fragile.metric("requests_total", "fragile", outcome="rejected") == 3


def test_a_reader_that_never_reads_holds_up_nobody_and_meets_its_deadline(fragile):
    body = json.dumps(
        {**ENDLESS, "stream": True, "num_top_log_probs": 20, "timeout_seconds": 4}
    ).encode()
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", fragile.address.http_port))
        stalled.sendall(
            b"POST /v2/models/fragile/generate_stream HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b"
            % (len(body), body)
        )

        def others_are_served_until_it_ends():
            assert fragile.generate("fragile", **SHORT)["num_output_tokens"] == 3
            return fragile.metric("requests_total", "fragile", outcome="timeout") == 1

        eventually(others_are_served_until_it_ends)


def test_a_fatal_error_answers_everyone_and_a_reload_mends_it(fragile, gateway, capsys):
    with closing(fragile.stream("fragile", **ENDLESS, stream=True)) as running:
        next(running)
        assert "the engine has failed" in fragile.refusal("fragile-unary", input_ids=[499] * 3)
        with pytest.raises(InferenceServerException, match="the engine has failed"):
            list(running)
    assert "the engine has failed" in fragile.refusal("fragile", **SHORT)
    assert main(["health", "--url", fragile.address.url]) == 1
    assert "the engine has failed" in capsys.readouterr().err
    assert post(f"{gateway}/health", None)[0] == 503
    fragile.wait_until_idle("fragile")
    assert "illegal memory access" in fragile.log.read_text()

    (stub,) = fragile.stubs("fragile")
    fragile.grpc.unload_model("fragile")
    eventually(lambda: not stub.is_running())  # and with it, all of its memory
    with pytest.raises(
        InferenceServerException,
        match=r"UNAVAILABLE.*'fragile', which holds the engine, is not loaded",
    ):
        fragile.infer("fragile-unary", **SHORT)
    client = openai.OpenAI(base_url=f"{gateway}/v1", api_key="none", max_retries=0)
    with pytest.raises(openai.InternalServerError, match="503"):
        client.completions.create(model="fragile", prompt="a")
    fragile.grpc.load_model("fragile")
    assert fragile.generate("fragile-unary", **SHORT)["num_output_tokens"] == 3
    assert (
        client.completions.create(model="fragile", prompt="a", max_tokens=1).usage.completion_tokens
        == 1
    )


def test_an_unload_drains(fragile):
    (stub,) = fragile.stubs("fragile")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(fragile.generate, "fragile-unary", **ENDLESS | {"max_tokens": 2000})
        eventually(lambda: fragile.metric("requests_running", "fragile") == 1)
        fragile.grpc.unload_model("fragile")
    assert reply.result()["num_output_tokens"] == 2000
    eventually(lambda: not stub.is_running())


def test_a_short_soak(tmp_path):
    report = soak.run(tmp_path, requests=1000, clients=200)
    assert min(report["cancelled"], report["invalid"]) > 70


def test_a_forwarding_model_survives_a_storm_of_cancellations(tmp_path):
    report = soak.run(
        tmp_path, requests=2000, clients=200, cancelled=0.16, invalid=0.07, forwarded=1
    )
    assert (report["cancelled"] >= 300, report["invalid"] >= 100) == (True, True)


def test_streams_that_outrun_the_sending_hold_up_nobody(tmp_path):
    report = soak.run(tmp_path, requests=600, clients=200, cancelled=0.3, forwarded=0)
    assert report["cancelled"] > 150
