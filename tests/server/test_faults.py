"""Overload, slow readers, unloads and a dying engine."""

import json
import shutil
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise, product
from string import ascii_lowercase

import openai
import pytest
from tritonclient.utils import InferenceServerException

from benchmarks.common import free_ports
from tests.support.fragile import (
    BUG,
    DEVICE_ERROR,
    ENDLESS,
    SHORT,
    SLOW_TEXT,
    STUCK,
    Gate,
    expose_is_ready,
    health,
    is_ready,
    save_fragile,
)
from tests.support.server import build, eventually, post, serving
from triton_lm.api.errors import OUTCOMES
from triton_lm.cli.main import main
from triton_lm.gateway.server import in_background

STEP_TIMEOUT = 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def gate(folder):
    return Gate(folder)


@pytest.fixture(scope="module")
def fragile(folder, gate):
    checkpoint, repository = save_fragile(folder / "fragile", gate), folder / "repository"
    limits = ("--max-sequences", 2, "--max-queue", 1, "--kv-cache-memory", "256MiB")
    build(repository, checkpoint, "--trust-remote-code", *limits, "--step-timeout", STEP_TIMEOUT)
    for model in ("fragile", "fragile-unary"):
        expose_is_ready(repository / model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", str(folder / "modules"))
        patch.setattr("triton_lm.cli.process._STACK_BYTES", 8 << 20)  # as a plain Triton has
        with serving(repository, "--model-control-mode=explicit", "--load-model=*") as client:
            yield client
    assert "Signal (6)" not in client.log.read_text()  # an abort at shutdown fails no request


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


def test_the_fast_paths_that_were_lost_are_counted(fragile):
    assert fragile.metric("fallbacks", "fragile") == 2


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


def test_a_request_that_is_slow_to_prepare_holds_up_nobody_and_ends_once(fragile, gateway, gate):
    def count(outcome):
        return fragile.metric("requests_total", "fragile", outcome=outcome)

    fragile.wait_until_idle("fragile")
    before = {outcome: count(outcome) for outcome in OUTCOMES}
    slow = {"text_input": SLOW_TEXT, "max_tokens": 1}
    with gate:
        inputs = fragile.tensors("fragile-unary", slow | {"num_return_sequences": 2})
        call = fragile.grpc.async_infer("fragile-unary", inputs, lambda result, error: None)
        eventually(gate.reached)
        assert fragile.generate("fragile", text_input="a", max_tokens=1)["num_output_tokens"] == 1
        assert post(f"{gateway}/v1/completions", {"prompt": "a"})[0] == 200
        assert post(f"{gateway}/health", None)[0] == 200
        assert is_ready(fragile, "fragile")
        assert "with 2 of 3 sequences" in fragile.refusal("fragile", **SHORT, n=2)
        assert "deadline" in fragile.refusal("fragile", **slow, timeout_seconds=0.2)
        call.cancel()
        eventually(lambda: count("cancelled") == before["cancelled"] + 1)
        assert fragile.generate("fragile", **SHORT, n=3)["num_output_tokens"] == [3] * 3
    fragile.wait_until_idle("fragile")
    changes = {outcome: count(outcome) - before[outcome] for outcome in OUTCOMES}
    assert +Counter(changes) == {"success": 3, "rejected": 1, "timeout": 1, "cancelled": 1}


def test_a_chunk_that_is_large_enough_for_a_lane_keeps_its_place_in_the_stream(fragile):
    asked = {"input_ids": [7, 8] * 1000, "max_tokens": 40, "ignore_eos": True}
    scores = {"return_prompt_log_probs": True, "num_top_log_probs": 20}
    chunks = list(fragile.stream("fragile", **asked, **scores, stream=True))
    assert chunks[0]["prompt_top_ids"].shape == (1, 1999, 20)
    ids = [token for chunk in chunks for token in chunk["output_ids"][0, 0].tolist()]
    assert ids == fragile.generate("fragile-unary", **asked, **scores)["output_ids"]


def test_the_longest_chain_of_rules_does_not_overflow_the_stack(fragile):
    names = ["".join(each) for each in product(ascii_lowercase, repeat=3)][:16_000]
    rules = "".join(f"{name}:{following}\n" for name, following in pairwise(["start", *names]))
    guide = {"guided_decoding_guide": f'{rules}{names[-1]}:"yes"'}
    reply = fragile.generate(
        "fragile", text_input="a", guided_decoding_guide_type="ebnf_grammar", **guide
    )
    assert reply["text_output"] == "yes"


def test_deeply_nested_json_does_not_overflow_a_forwarding_models_stack(fragile):
    error = fragile.refusal("fragile-unary", messages="[" * 20_000)
    assert error.startswith("messages") and "64" in error


@pytest.mark.parametrize("prompt", [{"input_ids": BUG}, {"text_input": "a bug"}], ids=str)
def test_an_unexpected_exception_fails_only_its_request(fragile, prompt):
    with closing(fragile.stream("fragile", **ENDLESS, stream=True)) as running:
        next(running)
        assert "failed with an unexpected" in fragile.refusal("fragile-unary", **prompt)
        assert fragile.generate("fragile", **SHORT)["num_output_tokens"] == 3
        assert health(fragile, "fragile") == ""
        tokens = fragile.metric("generated_tokens_total", "fragile")
        eventually(lambda: fragile.metric("generated_tokens_total", "fragile") > tokens + 99)
    fragile.wait_until_idle("fragile")


def test_a_stuck_step_fails_health_and_its_requests_until_it_returns(fragile, gateway, gate):
    problem = f"a step has run for longer than step_timeout, which is {STEP_TIMEOUT} seconds"
    with gate:
        started = time.monotonic()
        assert problem in fragile.refusal("fragile-unary", input_ids=STUCK, max_tokens=1)
        assert time.monotonic() - started > STEP_TIMEOUT
        assert problem in health(fragile, "fragile")
        assert problem in health(fragile, "fragile-unary")
        assert problem in fragile.refusal("fragile", **SHORT)
        assert (post(f"{gateway}/health", None)[0], is_ready(fragile, "fragile")) == (503, False)
    eventually(lambda: is_ready(fragile, "fragile"))
    assert health(fragile, "fragile-unary") == ""
    assert fragile.generate("fragile", **SHORT)["num_output_tokens"] == 3


def test_a_fatal_error_answers_everyone_and_a_reload_mends_it(fragile, gateway, capsys):
    with closing(fragile.stream("fragile", **ENDLESS, stream=True)) as running:
        next(running)
        assert "the engine has failed" in fragile.refusal("fragile-unary", input_ids=DEVICE_ERROR)
        with pytest.raises(InferenceServerException, match="the engine has failed"):
            list(running)
    assert "the engine has failed" in fragile.refusal("fragile", **SHORT)
    assert main(["health", "--url", fragile.address.url]) == 1
    assert "the engine has failed" in capsys.readouterr().err
    assert post(f"{gateway}/health", None)[0] == 503
    fragile.wait_until_idle("fragile")
    assert "illegal memory access" in fragile.log.read_text()

    (stub,) = fragile.stubs("fragile")
    assert not is_ready(fragile, "fragile")
    assert "the engine has failed" in health(fragile, "fragile-unary")
    eventually(lambda: is_ready(fragile, "fragile-unary"))
    fragile.grpc.unload_model("fragile")
    eventually(lambda: not stub.is_running())  # and with it, all of its memory
    eventually(lambda: not is_ready(fragile, "fragile-unary"))
    assert "'fragile', which holds the engine, is not loaded" in health(fragile, "fragile-unary")
    with pytest.raises(
        InferenceServerException,
        match=r"UNAVAILABLE.*'fragile', which holds the engine, is not loaded",
    ):
        fragile.infer("fragile-unary", **SHORT)
    client = openai.OpenAI(base_url=f"{gateway}/v1", api_key="none", max_retries=0)
    with pytest.raises(openai.InternalServerError, match="503"):
        client.completions.create(model="fragile", prompt="a")
    fragile.grpc.load_model("fragile")
    eventually(lambda: is_ready(fragile, "fragile-unary"))
    assert fragile.generate("fragile-unary", **SHORT)["num_output_tokens"] == 3
    assert (
        client.completions.create(model="fragile", prompt="a", max_tokens=1).usage.completion_tokens
        == 1
    )


def test_a_model_with_two_versions_is_listed_once_and_counted_apart(fragile, gateway, folder):
    model = folder / "repository/fragile"
    shutil.copytree(model / "1", model / "2")
    with (model / "config.pbtxt").open("a") as config:
        config.write("version_policy { all {} }")
    fragile.grpc.load_model("fragile")
    assert [each["id"] for each in post(f"{gateway}/v1/models", None)[1]["data"]] == ["fragile"]
    assert post(f"{gateway}/v1/completions", {"prompt": "a"})[0] == 200  # so it needs no name
    labels = {"outcome": "success", "version": "2"}
    eventually(lambda: fragile.metric("requests_total", "fragile", **labels) == 1)


def test_an_unload_drains(fragile):
    (stub,) = fragile.stubs("fragile")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(fragile.generate, "fragile-unary", **ENDLESS | {"max_tokens": 2000})
        eventually(lambda: sum(fragile.series("requests_running", "fragile")) == 1)
        fragile.grpc.unload_model("fragile")
    assert reply.result()["num_output_tokens"] == 2000
    eventually(lambda: not stub.is_running())
