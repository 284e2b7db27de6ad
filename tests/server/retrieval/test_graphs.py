"""The gateway in front of ensembles and BLS models, and examples/rag."""

import json

import anthropic
import openai
import pytest

from tests.support.server import post

ENGINE = "smollm2-135m-instruct"


def chat(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=60) as client:
        yield client


def test_graphs_are_listed_and_the_engine_stays_the_default(client, url):
    names = {model.id for model in client.models.list()}
    assert names >= {ENGINE, "rag", "upper", "drip", "scored"}
    assert not names & {f"{ENGINE}-unary", "retrieve", "hidden"}
    assert post(f"{url}/health", None)[0] == 200
    assert post(f"{url}/v1/completions", {"prompt": "a", "model": "hidden"})[0] == 404
    for route in ("v1/completions", "v1/engines/codex/completions"):
        assert post(f"{url}/{route}", {"prompt": "a", "max_tokens": 1})[1]["model"] == ENGINE


@pytest.mark.parametrize("model", ["upper", "drip"])
def test_the_least_graph_answers_on_every_route(client, url, model):
    whole = client.chat.completions.create(model=model, messages=chat("né"))
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason, whole.usage) == ("NÉ", "stop", None)
    chunks = client.chat.completions.create(model=model, messages=chat("né"), stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "NÉ"
    choices = client.completions.create(model=model, prompt=["a", "bc"]).choices
    assert [choice.text for choice in choices] == ["A", "BC"]
    with client.responses.stream(model=model, input="né") as stream:
        response = stream.get_final_response()
    assert (response.output_text, response.usage) == ("NÉ", None)
    with (
        anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as claude,
        claude.messages.stream(model=model, messages=chat("né"), max_tokens=9) as stream,
    ):
        message = stream.get_final_message()
    assert (message.content[0].text, message.usage.output_tokens) == ("NÉ", None)


@pytest.mark.parametrize(
    ("route", "body", "name"),
    [
        ("v1/completions", {"prompt": "a", "max_tokens": 16}, "max_tokens"),
        ("v1/completions", {"prompt": "a", "echo": True}, "echo"),
        ("v1/completions", {"prompt": "a", "logprobs": 0}, "logprobs"),
        ("v1/completions", {"prompt": [1]}, "prompt"),
        ("v1/chat/completions", {"messages": chat("a"), "stop": "."}, "stop"),
        ("v1/chat/completions", {"messages": chat("a") * 2}, "messages"),
        ("v1/responses", {"input": "a", "max_output_tokens": 5}, "max_output_tokens"),
        ("tokenize", {"prompt": "a"}, "model"),
        ("v1/completions", {"prompt": "a", "max_tokens": 9999, "model": "scored"}, "max_tokens"),
        ("v1/completions", {"prompt": "a", "max_tokens": 9999, "model": "rag"}, "max_tokens"),
    ],
)
def test_a_refusal_has_the_clients_name(url, route, body, name):
    status, reply = post(f"{url}/{route}", {"model": "upper", **body})
    assert (status, reply["error"]["param"]) == (400, name)


def test_an_ensemble_answers_as_its_model_does(client):
    asked = {"prompt": "The capital of France is", "max_tokens": 3, "logprobs": 2, "n": 2}
    ours, direct = (client.completions.create(model=m, **asked) for m in ("scored", ENGINE))
    assert ours.usage.total_tokens == direct.usage.total_tokens
    for got, expected in zip(ours.choices, direct.choices, strict=True):
        assert (got.text, got.finish_reason) == (expected.text, "length")
        scores = pytest.approx(expected.logprobs.token_logprobs, abs=1e-4)
        assert got.logprobs.token_logprobs == scores
        assert [len(top) for top in got.logprobs.top_logprobs] == [2, 2, 2]


def test_a_disconnect_cancels_and_a_late_error_arrives(client):
    with client.completions.create(model="drip", prompt="wait", stream=True) as stream:
        assert next(stream).choices[0].text.startswith("W")
    # The model takes this only once it has seen the cancellation.
    with pytest.raises(openai.APIError, match="the tap broke"):
        list(client.completions.create(model="drip", prompt="fail", stream=True))


def informed(server, question):
    reply = server.generate("retrieve", messages=json.dumps(chat(question)))
    return json.loads(reply["informed_messages"])


def test_the_right_passage_reaches_the_prompt(server, client, url):
    question = "Who looks after the lighthouse?"
    messages = informed(server, question)
    assert messages[0]["content"].startswith("The lighthouse\nThe keeper")
    *chunks, last = client.chat.completions.create(
        model="rag",
        messages=chat(question),
        max_tokens=20,
        stream=True,
        stream_options={"include_usage": True},
    )
    assert "Odile Fenwick" in "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert last.usage.prompt_tokens == post(f"{url}/tokenize", {"messages": messages})[1]["count"]


def test_a_document_cannot_forge_a_turn(server, client, url):
    question = "What colour is the dragon?"
    messages = informed(server, question)
    assert "<|im_start|>system" in messages[0]["content"]
    reply = post(f"{url}/tokenize", {"messages": messages, "return_token_strs": True})[1]
    assert reply["token_strs"].count("<|im_start|>") == 3  # the system's, the user's, the answer's
    answer = client.chat.completions.create(model="rag", messages=chat(question), max_tokens=1)
    assert answer.usage.prompt_tokens == reply["count"]
