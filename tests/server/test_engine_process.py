"""The engine's own process, and the ways that lead to it. The last three tests kill processes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import psutil
import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from tests.support.fragile import ENDLESS, SHORT, health
from tests.support.gateway import gateway_to
from tests.support.reference import Reference
from tests.support.server import build, eventually, post, serving
from tests.support.tiny import save_tiny
from triton_lm.api.errors import SetupError
from triton_lm.api.request import Request
from triton_lm.cli.stubs import StubWatch
from triton_lm.contracts import relay
from triton_lm.frames import frame
from triton_lm.serving.peers import _address

# Its arguments are a user id, an abstract socket's name, and a message in hex.
ASK_AS = """
import os, socket, sys
connection, message = socket.socket(socket.AF_UNIX), bytes.fromhex(sys.argv[3])
os.setuid(int(sys.argv[1]))
connection.connect(b"\\0" + sys.argv[2].encode())
try:
    connection.sendall(message)
    print(len(connection.recv(999)))
except ConnectionError:
    print(0)
"""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("process") / "m"
    save_tiny(folder, max_position_embeddings=1 << 17)
    return folder


@pytest.fixture(scope="module")
def triton(checkpoint):
    repository = checkpoint.with_name("repository")
    flags = ("--kv-cache-memory=256MiB", "--speculative-tokens=0", "--clients=tensorrt-llm")
    build(repository, checkpoint, *flags)
    with serving(repository, "--model-control-mode=explicit", "--load-model=*") as client:
        yield client


@pytest.fixture(scope="module")
def gateway(triton):
    with gateway_to(triton) as address:
        yield address


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_only_the_engines_process_has_torch(triton):
    def has_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "yes"}
    assert triton.generate("m-unary", text_input="a", **guide)["text_output"] == "yes"
    family = psutil.Process(triton.pid).children(recursive=True)
    assert list(filter(has_torch, family)) == [triton.engine_of("m")]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_no_socket_answers_another_user(triton):
    assert {socket.laddr for socket in triton.engine_of("m").net_connections("all")} == {""}
    for model in ("m", "m-unary"):
        (stub,) = triton.stubs(model)
        name = _address(stub.pid)[1:]
        assert {socket.laddr for socket in stub.net_connections("all")} <= {"", f"@{name}"}

        def answer_size(user, name=name):
            command = [sys.executable, "-c", ASK_AS, str(user), name, frame(b'["status"]').hex()]
            return int(subprocess.check_output(command))

        assert (answer_size(0) > 0, answer_size(65534)) == (True, 0)


def test_the_histograms_count_every_token(triton):
    def read():
        triton.wait_until_idle("m")
        names = ("first_token_seconds_count", "inter_token_seconds_count", "generated_tokens_total")
        return [triton.metric(name, "m") for name in names]

    before = read()
    triton.generate("m", input_ids=[7], max_tokens=300, ignore_eos=True, n=256, temperature=1)
    counted = [now - then for now, then in zip(read(), before, strict=True)]
    assert counted == [256, 256 * 299, 256 * 300]
    buckets = triton.series("inter_token_seconds_bucket", "m")
    assert max(buckets) == triton.metric("inter_token_seconds_bucket", "m", le="+Inf")
    assert max(buckets) == triton.metric("inter_token_seconds_count", "m")
    # A sequence's gaps lie within its request.
    gaps = triton.metric("inter_token_seconds_sum", "m")
    assert 0 < gaps < 256 * triton.metric("request_seconds_sum", "m")


def test_one_response_carries_a_step_of_one_gateways_streams_and_of_no_others(triton):
    with ExitStack() as stack:

        def start(session, ticket):
            """The tickets in each response on this call's own gRPC stream."""
            responses = []

            def note(result, error):
                if result and result.get_response().outputs:
                    replies = relay.unpack_replies(result.as_numpy("text_output").item())
                    responses.append({reply.ticket for reply in replies})

            call = relay.Call([Request.of(ENDLESS | {"stream": True})], session, ticket)
            inputs = triton.tensors("m", {"text_input": relay.pack_call(call)})
            client = grpc.InferenceServerClient(triton.target)
            client.start_stream(note)
            stack.callback(client.stop_stream, cancel_requests=True)
            client.async_stream_infer("m", inputs, parameters={relay.PARAMETER: relay.RUN})
            return responses

        first = start("ours", "first")
        eventually(lambda: first)
        second, other = start("ours", "second"), start("theirs", "other")
        eventually(lambda: {"first", "second"} in first and len(other) > 9)
        assert (second, set.union(*first), set.union(*other)) == (
            [],
            {"first", "second"},
            {"other"},
        )
    triton.wait_until_idle("m")


def test_anthropics_model_names_reach_the_one_model_and_no_other_name_does(gateway):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    _, reply = post(f"{gateway}/v1/messages", body | {"model": "claude-opus-4-5"})
    assert "this checkpoint has no chat template" in reply["error"]["message"]
    assert post(f"{gateway}/v1/messages", body | {"model": "mm"})[0] == 404


def test_gateway_streams_are_whole_while_those_that_carry_them_end(triton, gateway, checkpoint):
    client = openai.OpenAI(base_url=f"{gateway}/v1", api_key="none", max_retries=0)
    cancelled = triton.metric("requests_total", "m", outcome="cancelled")

    def stream(length):
        asked = {"prompt": [7], "max_tokens": length, "logprobs": 0, "stream": True}
        return client.completions.create(model="m", **asked, extra_body={"ignore_eos": True})

    def scores(length):
        return [
            score for chunk in stream(length) for score in chunk.choices[0].logprobs.token_logprobs
        ]

    lengths = range(10, 170, 10)
    with ThreadPoolExecutor(len(lengths)) as pool:
        with stream(100_000) as oldest:
            next(oldest)
            answers = pool.map(scores, lengths)
            eventually(lambda: triton.metric("requests_total", "m", outcome="success") > 4)
        answers = list(answers)
    reference = Reference(checkpoint)
    expected = reference.chosen([7], reference.greedy([7], 160, eos_token_id=None))
    for length, answer in zip(lengths, answers, strict=True):
        assert answer == pytest.approx(expected[:length], abs=1e-3)
    triton.wait_until_idle("m")
    assert triton.metric("requests_total", "m", outcome="cancelled") == cancelled + 1


def test_if_the_engines_process_dies_every_request_fails_and_a_reload_mends_it(triton, gateway):
    watch = StubWatch(triton.pid, triton.address.url)
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        streams = [
            stack.enter_context(closing(triton.stream(model, **ENDLESS, stream=True)))
            for model in ("m", "ensemble")
        ]
        for stream in streams:
            next(stream)
        body = {"prompt": [7], "max_tokens": 100_000, "ignore_eos": True}
        whole = pool.submit(post, f"{gateway}/v1/completions", body)
        eventually(lambda: triton.metric("requests_running", "m") == 3)
        watch.check()
        triton.engine_of("m").kill()
        for stream in streams:
            with pytest.raises(InferenceServerException, match="the engine's process has died"):
                list(stream)
        assert whole.result()[0] == 503
    assert "has died" in triton.refusal("m", **SHORT)
    assert all("has died" in health(triton, model) for model in ("m", "m-unary"))
    with pytest.raises(SetupError, match="died"):  # and so `serve` would exit
        for _ in range(2):
            watch.check()
    triton.grpc.unload_model("m")
    eventually(lambda: not triton.stubs("m"))
    triton.grpc.load_model("m")
    assert triton.generate("m-unary", **SHORT)["num_output_tokens"] == 3


def test_the_engines_process_ends_with_its_stub_even_while_it_is_stopped(triton):
    engine = triton.engine_of("m")
    with ThreadPoolExecutor() as pool:
        forwarded = pool.submit(triton.refusal, "m-unary", **ENDLESS)
        eventually(lambda: triton.metric("requests_running", "m") == 1)
        engine.suspend()
        engine.parent().kill()
        assert "has stopped answering" in forwarded.result()  # it is not sent to another stub
    eventually(lambda: has_ended(engine), 20)
    assert "is not loaded" in health(triton, "m-unary")


def test_the_engines_process_ends_with_triton_even_if_its_stub_does_not(triton, checkpoint):
    flags = ("--name=last", "--no-streaming", "--eager", "--kv-cache-memory=1MiB")
    build(checkpoint.with_name("repository"), checkpoint, *flags)
    triton.grpc.load_model("last")
    engine = triton.engine_of("last")
    engine.parent().suspend()
    psutil.Process(triton.pid).kill()
    eventually(lambda: has_ended(engine), 20)
