"""Models that embed, rerank and classify, by Triton's own routes."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.pooling import embeddings, rerank_scores
from tests.support.server import eventually
from triton_lm.api.pooling import PADDING_SCORE
from triton_lm.cli.health import check_engines

EMBEDDER = "all-minilm-l6-v2"
RERANKER = "ms-marco-minilm-l6-v2"
CLASSIFIER = "distilbert-base-uncased-finetuned-sst-2-english"
GENERATOR = "smollm2-135m-instruct"
TEXTS = ["Paris is the capital of France.", "Cats purr."]


def test_embeddings_come_by_every_route(server):
    expected = embeddings("sentence-transformers/all-MiniLM-L6-v2", TEXTS)
    reply = server.generate(EMBEDDER, text_input=TEXTS)
    np.testing.assert_allclose(reply["embedding"], expected.ravel(), atol=1e-4)
    assert reply["num_input_tokens"] == [9, 6]

    arrays = server.infer(EMBEDDER, ["embedding"], text_input=[[text] for text in TEXTS])
    assert list(arrays) == ["embedding"]
    np.testing.assert_allclose(arrays["embedding"], expected, atol=1e-4)

    arrays = server.infer("vectors-of", text_input=[[text] for text in TEXTS])
    np.testing.assert_allclose(arrays["embedding"], expected, atol=1e-4)

    inputs = [{"name": "text_input", "datatype": "BYTES", "shape": [2, 1], "data": TEXTS}]
    _, reply = server.post(EMBEDDER, {"inputs": inputs, "parameters": {"dimensions": 8}}, "infer")
    (output,) = [output for output in reply["outputs"] if output["name"] == "embedding"]
    cut = expected[:, :8] / np.linalg.norm(expected[:, :8], axis=1, keepdims=True)
    np.testing.assert_allclose(np.reshape(output["data"], output["shape"]), cut, atol=1e-4)


def test_a_ragged_batch_is_reranked(server):
    expected = rerank_scores("cross-encoder/ms-marco-MiniLM-L6-v2", "France", TEXTS)
    reply = server.generate(RERANKER, query="France", documents=[*TEXTS, ""])
    np.testing.assert_allclose(reply["scores"], [*expected, PADDING_SCORE], atol=1e-4)
    arrays = server.infer(RERANKER, query=[["France"]] * 2, documents=[TEXTS, [TEXTS[1], ""]])
    np.testing.assert_allclose(
        arrays["scores"], [expected, [expected[1], PADDING_SCORE]], atol=1e-4
    )
    assert arrays["num_input_tokens"].tolist() == [[11, 8], [8, 0]]


def test_a_classifier_gives_its_label(server):
    reply = server.generate(CLASSIFIER, text_input="What a wonderful film!")
    assert reply["label"] == "POSITIVE"
    assert reply["labels"] == ["NEGATIVE", "POSITIVE"]
    assert reply["scores"] == pytest.approx([0, 1], abs=0.01)


def test_a_long_text_is_refused_unless_it_may_be_truncated(server):
    with pytest.raises(InferenceServerException, match="302 tokens; the limit is 256") as refusal:
        server.infer(EMBEDDER, text_input="a " * 300)
    assert refusal.value.status() == "StatusCode.INVALID_ARGUMENT"
    reply = server.generate(EMBEDDER, text_input="a " * 300, truncate=True)
    assert reply["num_input_tokens"] == 256


@pytest.mark.parametrize(
    ("model", "body", "purpose"),
    [
        (EMBEDDER, {"text_input": "a", "max_tokens": 5}, "embeds texts"),
        (EMBEDDER, {"query": "a", "documents": ["b", "c"]}, "embeds texts"),
        (EMBEDDER, {"text_input": "{}", "relay": "run"}, "embeds texts"),
        (RERANKER, {"text_input": "a"}, "scores documents for a query"),
        (CLASSIFIER, {"text_input": "a", "temperature": 1}, "classifies texts"),
        (GENERATOR, {"text_input": "a", "dimensions": 8}, "generates text"),
    ],
)
def test_the_wrong_kind_of_model_says_what_it_does(server, model, body, purpose):
    assert f"this model {purpose}" in server.refusal(model, **body)


def test_a_deadline_ends_a_call_and_its_work(server):
    late = server.metric("requests_total", RERANKER, outcome="timeout")
    documents = ["a " * 400] * 2000  # more than the queue's places, and minutes of work
    error = server.refusal(RERANKER, query="a", documents=documents, timeout_seconds=0.2)
    assert "the deadline of 0.2 seconds passed" in error
    eventually(lambda: server.metric("requests_total", RERANKER, outcome="timeout") == late + 1)
    server.generate(RERANKER, query="a", documents="b")
    eventually(lambda: not server.metric("requests_waiting", RERANKER), seconds=20)


def test_health_checks_reach_every_engine(server):
    assert {EMBEDDER, RERANKER, CLASSIFIER} < set(check_engines(server.address.url))
