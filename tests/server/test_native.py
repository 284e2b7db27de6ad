"""The native contract, on every route."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.reference import GPT2, SMOL, reference

MODEL = "smollm2-135m-instruct"
UNARY = f"{MODEL}-unary"


def test_the_headline_request(server):
    body = {"text_input": "def fib(n):", "max_tokens": 32, "temperature": 0.7, "top_p": 0.9}
    reply = server.generate(MODEL, **body, stop_words=["\n\n"], return_log_probs=True, seed=1)
    model, ids = reference(SMOL), reply["output_ids"]
    assert reply["text_output"] == model.decode(ids).split("\n\n")[0]
    assert reply["finish_reason"] == ("stop" if "\n\n" in model.decode(ids) else "length")
    assert (reply["num_input_tokens"], reply["num_output_tokens"]) == (5, len(ids))
    assert reply["output_log_probs"] == pytest.approx(model.chosen("def fib(n):", ids), abs=1e-3)
    assert reply["cum_log_probs"] == pytest.approx(sum(reply["output_log_probs"]), abs=1e-4)


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (MODEL, {"text_input": "Emoji: 🙂🙃🙂🙃🙂", "max_tokens": 21}),
        (
            MODEL,
            {"text_input": "Count: one, two,", "max_tokens": 30, "stop_words": ["ve, s", "four!"]},
        ),
        (
            "pieces",
            {
                "text_input": "the",
                "max_tokens": 90,
                "temperature": 1.0,
                "seed": 3,
                "ignore_eos": True,
            },
        ),
    ],
)
def test_streams_join_to_the_whole_answer(server, model, body):
    whole = server.generate(model, **body, num_top_log_probs=2)
    over_http = list(server.events(model, **body, num_top_log_probs=2, stream=True))
    over_grpc = list(server.stream(model, **body, num_top_log_probs=2, stream=True))
    for chunks in (over_http, over_grpc):
        joined = {
            name: [x for c in chunks for x in np.ravel(c[name]).tolist()] for name in over_grpc[0]
        }
        assert len(chunks) > 3
        assert "".join(joined["text_output"]) == whole["text_output"]
        assert joined["finish_reason"] == [""] * (len(chunks) - 1) + [whole["finish_reason"]]
        assert sum(joined["num_output_tokens"]) == whole["num_output_tokens"]
        for name in ("output_ids", "top_ids"):
            assert joined[name] == whole[name]
        assert joined["output_log_probs"] == pytest.approx(whole["output_log_probs"], abs=1e-4)
    assert model == "pieces" or "\ufffd" not in whole["text_output"]


def test_top_and_prompt_log_probs_equal_a_plain_forward(server):
    model = reference(SMOL)
    prompt = model.encode("The quick brown fox jumps over the lazy dog. " * 30)
    reply = server.infer(
        UNARY, input_ids=prompt, max_tokens=4, num_top_log_probs=5, return_prompt_log_probs=True
    )
    rows = model.log_probs(prompt + reply["output_ids"][0, 0, :-1].tolist())
    values, ids = rows.topk(5)
    assert (
        np.concatenate([reply["prompt_top_ids"][0], reply["top_ids"][0, 0]]).tolist()
        == ids.tolist()
    )
    got = np.concatenate([reply["prompt_top_log_probs"][0], reply["top_log_probs"][0, 0]])
    assert got == pytest.approx(values.numpy(), abs=1e-3)
    scored = server.generate(MODEL, input_ids=prompt, max_tokens=0)
    assert (scored["text_output"], scored["output_ids"], scored["finish_reason"]) == (
        "",
        [],
        "length",
    )
    assert scored["prompt_log_probs"] == pytest.approx(
        model.chosen(prompt[:1], prompt[1:]), abs=1e-3
    )


def test_chat_goes_through_the_template_and_ends_at_eos(server):
    model, messages = (
        reference(SMOL),
        [{"role": "user", "content": "What is the capital of France?"}],
    )
    prompt = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reply, expected = (
        server.generate(MODEL, messages=json.dumps(messages)),
        model.greedy(prompt, 40),
    )
    assert (reply["output_ids"], reply["finish_reason"]) == (expected, "stop")
    assert (reply["text_output"], reply["num_input_tokens"]) == (
        model.decode(expected),
        len(prompt),
    )
    assert "no chat template" in server.refusal("gpt2", messages=json.dumps(messages))


def test_rows_are_independent_requests(server):
    reply = server.infer(
        "gpt2-unary",
        input_ids=[[464, 3290, 0], [40, 588, 262]],
        input_lengths=[[2], [3]],
        max_tokens=[[2], [4]],
        num_return_sequences=[[2], [2]],
    )
    first, second = (
        reference(GPT2).greedy([464, 3290], 2),
        reference(GPT2).greedy([40, 588, 262], 4),
    )
    assert reply["output_ids"].tolist() == [[[*first, -1, -1]] * 2, [second] * 2]
    assert reply["num_output_tokens"].tolist() == [[2, 2], [4, 4]]
    assert set(reply) == {output.name for output in server.metadata("gpt2-unary").outputs}


def test_sampling_varies_unless_it_is_seeded(server):
    def text(seed):
        more = {} if seed is None else {"seed": seed}
        return server.generate("gpt2", text_input="Once", max_tokens=12, temperature=1.0, **more)[
            "text_output"
        ]

    with ThreadPoolExecutor(12) as pool:
        *unseeded, first, second = pool.map(text, [None] * 10 + [2**64 - 1, 7])
    assert len(set(unseeded)) >= 9
    assert text(2**64 - 1) == first != second


def test_bad_words_and_other_apis_names(server):
    model = reference(GPT2)
    banned = [model.encode(word) for word in ("the", " the", "a", " a")]
    reply = server.generate(
        "gpt2", text_input="I went to", bad_words=["the", "a"], max_new_tokens=8, echo=True
    )
    assert reply["text_output"] == "I went to" + model.decode(
        model.greedy("I went to", 8, bad_words_ids=banned)
    )
    reply = server.generate(
        "gpt2", text_input="1, 2, 3,", stop=["5"], n=2, logprobs=1, traceparent="00-0"
    )
    assert (reply["text_output"], reply["top_ids"]) == ([" 4, "] * 2, reply["output_ids"])


def test_the_context_is_exact(server):
    fit = server.generate("pieces", input_ids=[9] * 100, max_tokens=28, ignore_eos=True)
    assert (fit["num_output_tokens"], fit["finish_reason"]) == (28, "length")
    assert (
        server.generate("pieces", input_ids=[9] * 100, ignore_eos=True)["output_ids"]
        == fit["output_ids"]
    )
    error = server.refusal("pieces", input_ids=[9] * 100, max_tokens=29)
    assert "100 prompt tokens plus max_tokens 29 exceed the context of 128" in error


@pytest.mark.parametrize("model", ["pieces", "pieces-unary"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input_ids": [512]}, "input_ids: token ids must be from 0 to 511, got 512"),
        ({"input_ids": [-1]}, "input_ids: must be an integer from 0"),
        ({"text_input": "a", "temprature": 0.5}, "nearest known name is temperature"),
        ({"text_input": "a", "max_new_tokens": 999}, "max_new_tokens: "),
        ({"text_input": "a b " * 12_500_000}, "50000000 bytes; the limit is 8388608"),
        ({"text_input": "a", "stop_words": ["a"] * 200_000}, "stop_words: has 200000 items"),
        (
            {
                "text_input": "a",
                "guided_decoding_guide_type": "regex",
                "guided_decoding_guide": "(",
            },
            "regex",
        ),
    ],
    ids=range(7),
)
def test_a_bad_request_fails_alone(server, model, body, message):
    assert message in server.refusal(model, **body)
    assert (
        server.generate(model, text_input="a", max_tokens=2, ignore_eos=True)["num_output_tokens"]
        == 2
    )


def test_errors_keep_their_code_through_the_unary_model(server):
    for values, status in (
        ({"text_input": b"\xff"}, "INVALID_ARGUMENT"),
        ({"text_input": "a", "max_tokens": 9000}, "INVALID_ARGUMENT"),
        (
            {"text_input": "a", "max_tokens": 2000, "ignore_eos": True, "timeout_seconds": 0.05},
            "UNAVAILABLE",
        ),
    ):
        with pytest.raises(InferenceServerException) as raised:
            server.infer(UNARY, **values)
        assert raised.value.status() == f"StatusCode.{status}"


def test_infer_over_http(server):
    inputs = [
        {"name": "text_input", "shape": [1, 1], "datatype": "BYTES", "data": ["Hello"]},
        {"name": "beam_width", "shape": [1, 1], "datatype": "INT32", "data": [2]},
    ]
    body = {"inputs": inputs, "parameters": {"max_tokens": 4}, "outputs": [{"name": "text_output"}]}
    status, reply = server.post("gpt2-unary", body, "infer")
    beams = reference(GPT2).generate("Hello", 4, num_beams=2, num_return_sequences=2)
    assert (status, reply["outputs"][0]["data"]) == (
        200,
        [reference(GPT2).decode(beam) for beam in beams],
    )


@pytest.mark.parametrize("route", ["events", "stream"])
def test_a_short_request_overtakes_a_long_one_whose_client_then_leaves(server, route):
    server.wait_until_idle(MODEL)
    before = server.metric("generated_tokens_total", MODEL)
    cancelled = server.metric("requests_total", MODEL, outcome="cancelled")
    long = getattr(server, route)(
        MODEL, text_input="Once", max_tokens=2000, temperature=1.0, ignore_eos=True, stream=True
    )
    with closing(long):
        for _ in range(5):
            next(long)
        assert (
            server.generate(UNARY, text_input="Hi", max_tokens=3, ignore_eos=True)[
                "num_output_tokens"
            ]
            == 3
        )
    server.wait_until_idle(MODEL)
    assert server.metric("requests_total", MODEL, outcome="cancelled") == cancelled + 1
    assert server.metric("generated_tokens_total", MODEL) - before < 200


def test_cancelling_a_unary_call_reaches_the_engine(server):
    cancelled = server.metric("requests_total", MODEL, outcome="cancelled")
    inputs = server.tensors(UNARY, {"text_input": "Once", "max_tokens": 8000, "ignore_eos": True})
    with pytest.raises(InferenceServerException, match="Deadline"):
        server.grpc.infer(UNARY, inputs, client_timeout=0.5)
    server.wait_until_idle(MODEL)
    assert server.metric("requests_total", MODEL, outcome="cancelled") == cancelled + 1


def test_a_forwarding_model_has_no_torch_and_the_log_has_no_prompts(server):
    server.generate(UNARY, text_input="a very private prompt", max_tokens=1)
    server.refusal(UNARY, messages="a very private prompt")
    (stub,) = server.stubs(UNARY)
    assert not [each.path for each in stub.memory_maps() if "torch" in each.path]
    assert stub.memory_info().rss < 60e6
    assert "very private" not in server.log.read_text()


def test_metrics_count_what_was_served(server):
    names = ["prompt_tokens_total", "generated_tokens_total", "prefix_hit_tokens_total"]
    names += ["first_token_seconds_count", "request_seconds_count"]
    server.wait_until_idle("pieces")
    before = [server.metric(name, "pieces") for name in names]
    for _ in range(2):
        server.generate("pieces", input_ids=[77] * 40, max_tokens=20, logit_bias='{"77": 100}')
    server.wait_until_idle("pieces")
    assert [server.metric(n, "pieces") - old for n, old in zip(names, before, strict=True)] == [
        80,
        40,
        32,
        2,
        2,
    ]
    assert server.metric("inter_token_seconds_count", "pieces") > 0
    assert (
        0
        < server.metric("accepted_draft_tokens_total", "pieces")
        <= server.metric("draft_tokens_total", "pieces")
    )
