"""The OpenAI endpoint, through the official client."""

import asyncio
import json
import socket

import jsonschema
import openai
import pytest
from starlette.testclient import TestClient

from tests.support.reference import GPT2, SMOL, reference
from tests.support.server import eventually, post
from triton_lm.gateway import incoming
from triton_lm.gateway.app import ROUTES, create_app
from triton_lm.gateway.key import Keys
from triton_lm.gateway.protocols.choices import CompletionReply
from triton_lm.gateway.protocols.completions import CompletionBody

MODEL = "smollm2-135m-instruct"
AUTHORIZED = {"Authorization": "Bearer open-sesame"}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_completions_with_echo_and_log_probs(client):
    model, prompt = reference(GPT2), "Café 🙂 is a"
    ids = model.encode(prompt) + model.greedy(prompt, 4)
    reply = client.completions.create(
        model="gpt2", prompt=prompt, max_tokens=4, temperature=0, echo=True, logprobs=3
    )
    (choice,) = reply.choices
    scores, rows = choice.logprobs, model.log_probs(ids[:-1])
    assert (choice.text, choice.finish_reason) == (model.decode(ids), "length")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(ids) - 4, len(ids))
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(model.chosen(ids[:1], ids[1:]), abs=1e-3)
    for top, row in zip(scores.top_logprobs[1:], rows, strict=True):
        assert list(top.values())[:3] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_offsets_skip_what_an_echo_does_not_show(client):
    reply = client.completions.create(
        model="pieces", prompt="the License", max_tokens=0, echo=True, logprobs=0
    )
    scores = reply.choices[0].logprobs
    assert (scores.tokens, scores.text_offset) == (["<s>", " the", " License"], [0, 0, 3])


def test_scoring_as_lm_evaluation_harness_asks(client):
    prompts = [[464, 3290, 318], [40, 588]]
    reply = client.completions.create(
        model="gpt2",
        prompt=prompts,
        max_tokens=1,
        temperature=0,
        echo=True,
        logprobs=1,
        logit_bias={"50256": 100},
        seed=1234,
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        expected = reference(GPT2).chosen(prompt[:1], [*prompt[1:], 50256])
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)


def test_streamed_completions_join_to_the_whole(client):
    asked = {
        "model": "gpt2",
        "prompt": ["One of the", "Two days after"],
        "n": 2,
        "seed": -5,
        "temperature": 1,
        "stop": ".",
        "logprobs": 1,
        "max_tokens": 12,
    }
    whole = client.completions.create(**asked, top_p=None)
    *chunks, last = client.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({choice.text for choice in whole.choices}) == 4
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [
            offset for part in parts for offset in part.logprobs.text_offset
        ] == choice.logprobs.text_offset
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [
            choice.finish_reason
        ]


def test_chat_streamed_and_not(client):
    model = reference(SMOL)
    prompt = model.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    ids = model.greedy(prompt, 30)
    reply = client.chat.completions.create(
        model=MODEL, messages=QUESTION, max_completion_tokens=30, logprobs=True, top_logprobs=2
    )
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        model.decode(ids),
        "stop",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(ids))
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(
        model.chosen(prompt, ids), abs=1e-3
    )
    assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}

    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    with client.chat.completions.stream(model=MODEL, messages=parts) as stream:
        assert stream.get_final_completion().choices[0].message.content == choice.message.content


def test_each_streamed_choice_opens_with_its_role_so_the_sdk_counts_logprobs_once(client):
    asked = {"model": MODEL, "messages": QUESTION, "n": 2, "logprobs": True, "max_tokens": 30}
    with client.chat.completions.stream(**asked) as stream:
        chunks = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
        streamed = stream.get_final_completion()
    for index, choice in enumerate(client.chat.completions.create(**asked).choices):
        first, *rest = [chunk for chunk in chunks if chunk.index == index]
        assert (first.delta.role, first.delta.content, first.logprobs) == ("assistant", "", None)
        assert {chunk.delta.role for chunk in rest} == {None}
        joined = streamed.choices[index]
        assert joined.message.content == choice.message.content
        assert [each.token for each in joined.logprobs.content] == [
            each.token for each in choice.logprobs.content
        ]


def test_large_bodies_and_replies_are_handled_off_the_event_loop(client, monkeypatch):
    on_loop = []

    def noting(real):
        def call(*arguments):
            on_loop.append(asyncio._get_running_loop() is not None)
            return real(*arguments)

        return call

    monkeypatch.setattr(incoming, "json_object", noting(incoming.json_object))
    monkeypatch.setattr(CompletionBody, "ask", noting(CompletionBody.ask))
    monkeypatch.setattr(CompletionReply, "whole", noting(CompletionReply.whole))
    reply = client.completions.create(
        model="pieces", prompt=[[123] * 100] * 32, max_tokens=1, echo=True, logprobs=1
    )
    assert (reply.usage.prompt_tokens, on_loop) == (3200, [False, False, False])


def test_response_format(client):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    reply = client.chat.completions.create(model=MODEL, messages=QUESTION, response_format=form)
    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("completions", {"prompt": "a", "temperature": -1}, "temperature"),
        ("completions", {"prompt": [50257]}, "prompt"),
        ("completions", {"prompt": "a", "max_tokens": 1024}, "max_tokens"),
        ("completions", {"prompt": "a", "best_of": 2}, "best_of"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("completions", {"prompt": "a", "stop": [1]}, "stop"),
        ("completions", {"prompt": "a", "model": None}, "model"),
        ("chat/completions", {"messages": QUESTION}, "messages"),
        (
            "chat/completions",
            {"model": MODEL, "messages": [{"role": "\ud800", "content": "a"}]},
            "messages",
        ),
        ("chat/completions", {"messages": QUESTION, "tools": [{}]}, "tools"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages",
        ),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_parameter(url, route, body, param, stream):
    status, reply = post(
        f"{url}/v1/{route}", {"model": "gpt2", "stream": stream, **body}, AUTHORIZED
    )
    assert (status, reply["error"]["param"], reply["error"]["type"]) == (
        400,
        param,
        "invalid_request_error",
    )


def test_models_keys_and_bodies(url, client):
    listed = {model.id for model in client.models.list()}
    assert listed == {MODEL, "gpt2", "pythia-70m", "pieces", "agent"}
    with pytest.raises(openai.NotFoundError, match=f"served models are .*{MODEL}"):
        client.completions.create(model="davinci", prompt="a")
    assert post(f"{url}/health", None) == (200, {"status": "ok"})
    for headers in ({}, {"Authorization": "Bearer sésame"}):
        assert post(f"{url}/v1/models", None, headers)[0] == 401
    assert post(f"{url}/v1/completions", b"{", AUTHORIZED)[0] == 400
    assert post(f"{url}/v1/completions", b" " * ((8 << 20) + 1), AUTHORIZED)[0] == 413
    assert post(f"{url}/v1/moderations", {}, AUTHORIZED)[1]["error"]["message"] == "Not Found"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_work(server, url, stream):
    server.wait_until_idle(MODEL)
    cancelled = server.metric("requests_total", MODEL, outcome="cancelled")
    body = json.dumps(
        {"model": MODEL, "prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": stream}
    )
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer open-sesame"
    head += f"\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", int(url.rsplit(":")[-1]))) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: server.metric("requests_running", MODEL) == 1)
    eventually(
        lambda: server.metric("requests_total", MODEL, outcome="cancelled") == cancelled + 1,
        seconds=20,
    )


def test_a_chat_with_no_limit_runs_to_the_end_of_the_context(client, server):
    asked = {"model": "agent", "messages": QUESTION, "extra_body": {"ignore_eos": True}}
    assert client.chat.completions.create(**asked).usage.total_tokens == 2048
    native = server.generate("agent", messages=json.dumps(QUESTION), ignore_eos=True)
    assert native["num_output_tokens"] == 256


def test_values_that_ask_for_nothing_we_lack_are_accepted(url):
    history = [*QUESTION, {"role": "assistant", "content": None, "tool_calls": []}, *QUESTION]
    body = {"model": "agent", "messages": history, "stop": list("abcdefghijklmnopqrstuvwxyz")}
    body |= {"tool_choice": "auto", "top_k": -1, "max_tokens": -1, "priority": 0, "store": True}
    body |= {"cache_prompt": True, "reasoning_effort": "none", "verbosity": "low"}
    body |= {"prompt_cache_retention": "24h", "prompt_cache_options": {"mode": "implicit"}}
    body |= {"stream_options": {"include_obfuscation": False}, "parallel_tool_calls": False}
    route = f"{url}/v1/chat/completions"
    assert post(route, body, AUTHORIZED)[0] == 200
    for name, value in (("priority", 1), ("verbosty", "low"), ("chat_template", "a")):
        assert post(route, body | {name: value}, AUTHORIZED)[1]["error"]["param"] == name


def test_vllms_options(client):
    model = reference(SMOL)

    def text(prompt, **options):
        asked = {"model": MODEL, "prompt": prompt, "max_tokens": 4, "extra_body": options}
        return client.completions.create(**asked).choices[0].text

    ids = model.encode("One, two, three, four, five")
    assert text(ids, truncate_prompt_tokens=3) == model.decode(model.greedy(ids[-3:], 4))
    assert text("Is it?", guided_choice=["a.b"]) == "a.b"
    assert text("Is it?", structured_outputs={"regex": "ab"}) == "ab"
    start = {model.tokenizer.convert_tokens_to_ids("<|im_start|>"): 100}
    assert text("a", logit_bias=start) == ""
    assert text("a", logit_bias=start, skip_special_tokens=False) == "<|im_start|>" * 4
    prompt = model.tokenizer.apply_chat_template(QUESTION)["input_ids"]
    chunks = client.chat.completions.create(
        model=MODEL,
        messages=QUESTION,
        max_tokens=3,
        stream=True,
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        extra_body={"add_generation_prompt": False},
    )
    usages = [(chunk.usage.prompt_tokens, chunk.usage.completion_tokens) for chunk in chunks]
    assert (sorted(usages), usages[-1]) == (usages, (len(prompt), 3))


@pytest.mark.parametrize("words", [1020, 2000, 20_000])
def test_a_prompt_that_is_too_long_has_openais_code(client, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="gpt2", prompt=" word" * words)
    assert refusal.value.code == "context_length_exceeded"


def test_mlservers_content_type_is_accepted(server):
    parameters = {"content_type": "str"}
    assert server.generate("pieces", text_input="a", max_tokens=1, parameters=parameters)


@pytest.mark.parametrize(("origins", "status"), [(["https://editor.example"], 200), ([], 405)])
def test_a_browsers_preflight_passes_only_for_an_allowed_origin(origins, status):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        headers["Access-Control-Request-Headers"] = "authorization"
        return browser.options("/v1/chat/completions", headers=headers)

    browser = TestClient(create_app("127.0.0.1:1", Keys("key"), origins))  # it never connects
    assert preflight("https://editor.example").status_code == status
    assert "access-control-allow-origin" not in preflight("https://other.example").headers


def test_the_openapi_schema_describes_every_body(url):
    status, document = post(f"{url}/openapi.json", None, AUTHORIZED)
    assert (status, set(ROUTES) - set(document["paths"])) == (200, set())
    body = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]
    schema = body["content"]["application/json"]["schema"] | {"components": document["components"]}
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid({"messages": QUESTION, "stream_options": {"include_usage": True}})
    assert not validator.is_valid({"messages": QUESTION, "stream_options": {"usage": True}})
