"""/v1/embeddings, /v1/rerank and /classify. Each must give what the model's own tensors do."""

import json
import socket

import jsonschema
import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings

from tests.support.cl100k import ENCODING, loaded_by
from tests.support.server import eventually, post

EMBEDDER = "all-minilm-l6-v2"
RERANKER = "ms-marco-minilm-l6-v2"
CLASSIFIER = "distilbert-base-uncased-finetuned-sst-2-english"
MANY = [str(number) for number in range(130)]  # more than one call takes
LONG = "tea " * 600
QUERY = "Where is Paris?"
PASSAGE = "Paris is in France."


@pytest.fixture
def embed(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client.embeddings.create


def answer(url, **body):
    status, reply = post(url, body)
    assert status == 200, reply
    return reply


def refusal(url, **body):
    status, reply = post(url, body)
    assert status == 400, reply
    return reply["error"]


def test_the_openai_sdk_gets_each_inputs_vector_in_order(server, embed):
    reply = embed(model=EMBEDDER, input=MANY)  # the SDK asks for base64
    assert [item.index for item in reply.data] == list(range(130))
    assert (reply.model, reply.usage.total_tokens) == (EMBEDDER, 3 * 130)
    for index in (0, 127, 129):
        (expected,) = server.infer(EMBEDDER, text_input=MANY[index])["embedding"]
        assert reply.data[index].embedding == pytest.approx(expected, abs=1e-5)
    (short,) = embed(model="", input="129", dimensions=8, encoding_format="float").data
    assert short.embedding == pytest.approx(expected[:8] / np.linalg.norm(expected[:8]), abs=1e-5)


def test_an_ensemble_embeds_as_its_model_does(url, embed):
    texts = MANY[:10]  # it takes 8 rows at a time
    ours, direct = (embed(model=model, input=texts).data for model in ("vectors-of", EMBEDDER))
    for got, expected in zip(ours, direct, strict=True):
        assert got.embedding == pytest.approx(expected.embedding, abs=1e-5)
    error = refusal(f"{url}/v1/embeddings", model="vectors-of", input=[*texts, LONG])
    assert (error["param"], error["code"]) == ("input[10]", "context_length_exceeded")
    error = refusal(f"{url}/v1/embeddings", model="vectors-of", input="a", dimensions=8)
    assert error["param"] == "dimensions"


def test_langchains_ids_are_embedded_as_the_text_that_they_spell(server, url):
    texts = ["Café crème", ""]
    with loaded_by(lambda name: ENCODING):
        vectors = OpenAIEmbeddings(base_url=f"{url}/v1", api_key="none").embed_documents(texts)
    for text, vector in zip(texts, vectors, strict=True):
        (expected,) = server.infer(EMBEDDER, text_input=text)["embedding"]
        assert vector == pytest.approx(expected, abs=1e-5)


def test_a_long_text_is_refused_by_its_index_unless_it_may_be_cut(url):
    error = refusal(f"{url}/v1/embeddings", input=[*MANY, LONG])
    assert (error["param"], error["code"]) == ("input[130]", "context_length_exceeded")
    assert error["message"].startswith("input[130]: has 602 tokens; the limit is 256")
    assert answer(f"{url}/v1/embeddings", input=LONG, truncate=True)["usage"]["total_tokens"] == 256
    assert refusal(f"{url}/v1/rerank", query="a", documents=["b", LONG])["param"] == "documents[1]"


def test_rerank_sorts_the_documents_of_all_calls(server, url):
    document = {"text": PASSAGE, "id": "7"}
    asked = {"query": "Paris", "documents": [*MANY, document], "top_n": 2}
    best, second = answer(f"{url}/v1/rerank", **asked, return_documents=True)["results"]
    expected = server.infer(RERANKER, query="Paris", documents=[PASSAGE])["scores"].item()
    score = pytest.approx(expected, abs=1e-4)
    assert best == {"index": 130, "relevance_score": score, "document": document}
    assert second["document"] == {"text": MANY[second["index"]]}


def test_max_tokens_per_doc_is_kept_or_refused(url):
    asked = {"model": "rerank-v3.5", "query": QUERY, "documents": ["", LONG]}
    reply = answer(f"{url}/v2/rerank", **asked, max_tokens_per_doc=4096)
    assert reply["meta"]["tokens"]["input_tokens"] == 7 + 512
    assert [set(result) for result in reply["results"]] == [{"index", "relevance_score"}] * 2
    error = refusal(f"{url}/v2/rerank", **asked | {"documents": ["", QUERY]}, max_tokens_per_doc=8)
    assert error["message"].startswith("max_tokens_per_doc: documents[1] and the query have 11")


def test_classify_gives_labels_and_probabilities(server, url):
    good, bad = answer(f"{url}/classify", input=["I love it", "I hate it"])["data"]
    (expected,) = server.infer(CLASSIFIER, text_input="I hate it")["scores"]
    probs = pytest.approx(expected, abs=1e-5)
    assert good["label"] == "POSITIVE"
    assert bad == {"index": 1, "label": "NEGATIVE", "probs": probs, "num_classes": 2}


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("/v1/embeddings", {"model": RERANKER}, "for a query; ask it at /v1/rerank"),
        ("/classify", {"model": EMBEDDER}, "embeds texts; ask it at /v1/embeddings"),
        ("/v1/responses", {"model": CLASSIFIER}, "classifies texts; ask it at /classify"),
        ("/v1/embeddings", {"dimensions": 385}, "dimensions: must be from 1 to 384"),
        ("/v1/embeddings", {"prompt_name": "query"}, "prompt_name: this model has no prompt"),
    ],
)
def test_what_a_model_cannot_do_is_refused(url, route, body, message):
    assert message in refusal(url + route, input="a", **body)["message"]


def test_a_disconnect_cancels_the_work(server, url):
    def count(outcome):
        return server.metric("requests_total", CLASSIFIER, outcome=outcome)

    cancelled = count("cancelled")
    body = json.dumps({"input": ["tea " * 500] * 2048})  # each call would take seconds
    head = f"POST /classify HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", int(url.rsplit(":")[-1]))) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: server.metric("requests_waiting", CLASSIFIER) > 64)
    eventually(lambda: count("cancelled") == cancelled + 1, seconds=20)


def test_the_openapi_schema_gives_the_forms_of_an_input(url):
    document = post(f"{url}/openapi.json", None)[1]
    validator = jsonschema.Draft202012Validator(document["components"]["schemas"]["EmbeddingBody"])
    assert all(validator.is_valid({"input": one}) for one in ("a", ["a"], [1], [[1]]))
    assert not validator.is_valid({"input": {"text": "a"}})
