"""Each client family's requests, as those clients build them."""

import functools
import json
import queue

import numpy as np
import pytest
import tritonclient.grpc as grpc
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from tests.support.reference import GPT2, SMOL, reference

MODEL = "smollm2-135m-instruct"
EOS = 50256
PROMPT = "The capital of France is"


@functools.cache
def smol(count):
    return reference(SMOL).decode(reference(SMOL).greedy(PROMPT, count))


def fauxpilot(server, model, prompt, n=1, stops=((0,), (-1,)), seeds=None, **changed):
    """The sixteen tensors of FauxPilot's proxy."""
    whole = np.int32 if model == "py-model" else np.uint32
    scalars = {
        whole: {
            "input_lengths": len(prompt),
            "request_output_len": 10,
            "runtime_top_k": 1,
            "beam_width": 1,
            "start_id": EOS,
            "end_id": EOS,
        },
        np.float32: {
            "runtime_top_p": 1,
            "beam_search_diversity_rate": 0,
            "temperature": 1,
            "len_penalty": 1,
            "repetition_penalty": 0,
        },
        np.bool_: {"is_return_log_probs": True},
    }
    tensors = {
        name: np.full((n, 1), changed.get(name, value), dtype)
        for dtype, group in scalars.items()
        for name, value in group.items()
    }
    return server.infer(
        model,
        **tensors,
        input_ids=np.array([prompt] * n, whole),
        random_seed=np.array(seeds or range(n), np.int32)[:, None],
        stop_words_list=np.array([stops] * n, np.int32),
        bad_words_list=np.array([[[0], [-1]]] * n, np.int32),
    )


@pytest.mark.parametrize("model", ["py-model", "fastertransformer"])
def test_fauxpilot(server, model):
    gpt2 = reference(GPT2)
    prompt = [EOS, *gpt2.encode("1, 2, 3,")]
    new, reply = gpt2.greedy(prompt, 10), fauxpilot(server, model, prompt)
    assert reply["output_ids"].tolist() == [[prompt + new]]
    assert reply["sequence_length"].tolist() == [[len(prompt) + 10]]
    assert reply["output_log_probs"][0, 0] == pytest.approx(gpt2.chosen(prompt, new), abs=1e-3)

    stopped = fauxpilot(server, model, prompt, stops=([9, *new[2:4]], [1, 3, -1]))
    assert stopped["output_ids"].tolist() == [[prompt + new[:4] + [EOS] * 6]]
    assert stopped["sequence_length"].tolist() == [[len(prompt) + 4]]

    rows = fauxpilot(server, model, prompt[:2], n=3, seeds=[5, 6, 5], runtime_top_k=0)[
        "output_ids"
    ].tolist()
    assert rows[0] == rows[2] != rows[1]
    with pytest.raises(
        InferenceServerException, match="beam_search_diversity_rate: is not supported"
    ):
        fauxpilot(server, model, prompt, beam_search_diversity_rate=0.5)
    with pytest.raises(InferenceServerException, match=r"request_output_len: .* context of 1024"):
        fauxpilot(server, model, prompt, request_output_len=2000)


def test_a_stop_sent_as_ids_also_matches_as_text(server):
    gpt2 = reference(GPT2)
    prompt = gpt2.encode("a.close(); b.close(); c.close")
    (bracket,), new = gpt2.encode(")"), gpt2.greedy(prompt, 1)
    assert gpt2.decode(new) == "();"
    reply = fauxpilot(server, "py-model", prompt, stops=([bracket], [1]))
    assert reply["sequence_length"].item() == len(prompt) + 1
    assert gpt2.decode(reply["output_ids"][0, 0, len(prompt)]) == "()"


@pytest.mark.parametrize("model", ["py-model", "fastertransformer"])
def test_the_proxy_finds_a_stop_that_ends_inside_a_token_at_the_very_end(server, model):
    gpt2, stop = reference(GPT2), "\ndef "
    prompt = gpt2.encode("def a(): pass\ndef b(): pass\ndef c(): pass\ndef d():")
    whole, stop_ids = gpt2.decode(gpt2.greedy(prompt, 10)), gpt2.encode(stop)
    assert whole.startswith(" pass\ndef e")
    reply = fauxpilot(server, model, prompt, stops=(stop_ids, [3, -1, -1]))
    answer = reply["output_ids"][0, 0, len(prompt) : reply["sequence_length"].item()]
    assert gpt2.decode(answer) == " pass" + stop
    assert reply["output_log_probs"].shape == (1, 1, len(answer))


def test_the_start_token_of_an_empty_prompt_is_not_part_of_the_answer(server):
    reply = fauxpilot(server, "py-model", [], n=2)
    assert reply["output_ids"].tolist() == [[reference(GPT2).greedy([EOS], 10)]] * 2
    assert reply["sequence_length"].tolist() == [[10]] * 2


def test_fastertransformer(server):
    model = reference(GPT2)
    long, short = model.encode(PROMPT), model.encode("Hello")
    rows = {
        "input_ids": [long, short + [0] * 4],
        "input_lengths": [[5], [1]],
        "request_output_len": [[4], [4]],
    }
    ids = server.infer("ft.fastertransformer", **rows)["output_ids"]
    assert ids.tolist() == [
        [long + model.greedy(long, 4)],
        [short + model.greedy(short, 4) + [EOS] * 4],
    ]

    row = {"input_ids": long, "input_lengths": 5, "request_output_len": 6, "random_seed": 2**63}
    ids = server.infer("ft.fastertransformer", **row, beam_width=2, len_penalty=1)["output_ids"]
    assert ids[0, :, 5:].tolist() == model.generate(long, 6, num_beams=2, num_return_sequences=2)

    banned = [model.encode(word) for word in ("the", " the", "a, b", " a, b")]
    text = model.decode(model.greedy(long, 12, bad_words_ids=banned))
    stop = text[-6:-3]
    reply = server.infer(
        "ft.ensemble", INPUT_0=PROMPT, INPUT_1=12, INPUT_2='the,"a, b"', INPUT_3=f'zzz,"{stop}"'
    )
    assert reply["OUTPUT_0"].item() == PROMPT + text.split(stop)[0]


@pytest.mark.parametrize("model", ["ensemble", MODEL])
def test_openai_trtllm(server, model):
    """It sends typed `contents`, and reads the first output of every response."""
    request = service_pb2.ModelInferRequest(model_name=model, outputs=[{"name": "text_output"}])
    for name, kind, field, value in (
        ("text_input", "BYTES", "bytes", PROMPT.encode()),
        ("max_tokens", "INT32", "int", 12),
        ("bad_words", "BYTES", "bytes", b""),
        ("stop_words", "BYTES", "bytes", b"</s>"),
        ("top_p", "FP32", "fp32", 1),
        ("temperature", "FP32", "fp32", 0),
        ("presence_penalty", "FP32", "fp32", 0),
        ("beam_width", "INT32", "int", 1),
        ("stream", "BOOL", "bool", True),
        ("random_seed", "UINT64", "uint64", 1),
    ):
        request.inputs.add(
            name=name, datatype=kind, shape=[1, 1], contents={f"{field}_contents": [value]}
        )
    responses = list(server.grpc._client_stub.ModelStreamInfer(iter([request])))
    assert len(responses) > 3
    assert b"".join(
        each.infer_response.raw_output_contents[0][4:] for each in responses
    ).decode() == smol(12)


@pytest.mark.parametrize("model", ["ensemble", MODEL])
def test_nvidias_openai_frontend(server, model):
    values = {
        "text_input": PROMPT,
        "max_tokens": 12,
        "stop_words": [""],
        "temperature": 0,
        "top_p": 1,
        "seed": 1,
    }
    values |= {"frequency_penalty": 0, "presence_penalty": 0, "exclude_input_in_output": True}
    values |= {"return_num_input_tokens": True, "return_num_output_tokens": True}
    for stream in (False, True):
        chunks = list(server.stream(model, **values, stream=stream))
        assert "".join(chunk["text_output"].item() for chunk in chunks) == smol(12)
        assert (
            chunks[0]["num_input_tokens"].item(),
            sum(c["num_output_tokens"].item() for c in chunks),
        ) == (5, 12)


@pytest.mark.parametrize(("model", "echo"), [("ensemble", PROMPT), (MODEL, "")])
def test_litellm(server, model, echo):
    parameters = {"max_tokens": 2000, "stop_words": [""], "bad_words": [""]}
    chat = reference(SMOL).tokenizer.apply_chat_template(
        [{"role": "user", "content": "Capital of Spain?"}],
        add_generation_prompt=True,
        tokenize=False,
    )
    reply = server.generate(model, text_input=chat, stream=False, parameters=parameters)
    assert reply["text_output"] == chat * bool(echo) + reference(SMOL).decode(
        reference(SMOL).greedy(chat, 60)
    )


def test_llamaindex(server):
    values = {"text_input": PROMPT, "top_k": 1, "top_p": 0, "temperature": 1, "length_penalty": 1}
    values |= {"repetition_penalty": 1, "random_seed": 0, "beam_width": 1, "stream": True}
    held = ["Paris. Paris never"]  # a stop that holds text back, and then fails
    chunks = [
        c["text_output"]
        for c in server.stream(
            "ensemble", ["text_output"], **values, max_tokens=12, stop_words=held
        )
    ]
    assert all(chunk.shape == (1,) and chunk[0] for chunk in chunks)
    assert "".join(chunk[0] for chunk in chunks) == smol(12)

    results = queue.SimpleQueue()
    with grpc.InferenceServerClient(server.target) as client:
        client.start_stream(lambda result, error: results.put(error))
        endless = server.tensors("ensemble", values | {"max_tokens": 8000, "ignore_eos": True})
        client.async_stream_infer("ensemble", endless, request_id="42")
        assert results.get(timeout=60) is None
        stop = {"input_ids": [0], "input_lengths": 0, "request_output_len": 0, "stop": True}
        client.async_stream_infer(
            "ensemble",
            server.tensors("ensemble", stop),
            request_id="42",
            parameters={"Streaming": True},
        )
        while (error := results.get(timeout=60)) is None:
            pass
    assert "cancelled" in str(error)
    server.wait_until_idle(MODEL)


def test_vllm(server):
    model = reference(SMOL)
    settings = json.dumps(
        {"temperature": "0", "max_tokens": "6", "top_k": -1, "logprobs": 2, "ignore_eos": "False"}
    )
    flags = (
        "finish_reason",
        "cumulative_logprob",
        "logprobs",
        "num_input_tokens",
        "num_output_tokens",
    )
    (reply,) = server.stream(
        "vllm_model",
        text_input=PROMPT,
        sampling_parameters=settings,
        **{f"return_{f}": True for f in flags},
    )
    ids = model.greedy(PROMPT, 6)
    log_probs = model.chosen(PROMPT, ids)
    assert [reply[name].item() for name in ("text_output", "finish_reason")] == [
        PROMPT + smol(6),
        "length",
    ]
    assert (reply["num_input_tokens"].item(), reply["num_output_tokens"].item()) == (5, 6)
    assert reply["cumulative_logprob"].item() == pytest.approx(sum(log_probs), abs=1e-3)
    for position, token, value in zip(
        json.loads(reply["logprobs"].item()), ids, log_probs, strict=True
    ):
        assert len(position) == 2
        assert position[str(token)] == {
            "logprob": pytest.approx(value, abs=1e-3),
            "rank": 1,
            "decoded_token": model.decode([token]),
        }

    chunks = list(
        server.events(
            "vllm_model", text_input=PROMPT, parameters={"stream": True, "temperature": 0}
        )
    )
    assert "".join(chunk["text_output"] for chunk in chunks) == smol(16)
    assert set(chunks[0]) == {"model_name", "model_version", "text_output"}

    def ask(**settings):
        return {
            "text_input": PROMPT,
            "exclude_input_in_output": True,
            "sampling_parameters": json.dumps(settings),
        }

    assert server.generate("vllm_model", **ask(guided_decoding={"choice": ["a.b", "(c)"]}))[
        "text_output"
    ] in ("a.b", "(c)")
    beams = server.generate("vllm_model", **ask(use_beam_search=True, best_of=3, max_tokens=5))
    assert beams["text_output"] == model.decode(model.greedy(PROMPT, 5, num_beams=3))
    assert "lora_name: 'x' is no LoRA" in server.refusal("vllm_model", **ask(lora_name="x"))
    assert "nearest known name is top_p" in server.refusal("vllm_model", **ask(topp=1))
