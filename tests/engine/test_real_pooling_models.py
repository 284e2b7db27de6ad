"""Published checkpoints, from text to result, against the libraries that they were made for."""

import numpy as np
import pytest
from scipy.special import softmax

from tests.support.pooling import class_logits, embeddings, rerank_scores
from triton_lm.api.pooling import PoolingRequest
from triton_lm.api.settings import Settings
from triton_lm.frontend.pooling_engine import open_pooler

TEXTS = [
    "Paris is the capital of France.",
    "  Ünïcode, 中文 and 🙂, with spaces around \n",
    "a [SEP] b [MASK]",
    "What a dull film. " * 6,
]


def opened(checkpoint, task):
    """The small steps part the texts among several."""
    return open_pooler(Settings(checkpoint, task=task, precision="fp32", max_sequences=3))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def assert_texts_give(pooler, texts, expected):
    requests = [PoolingRequest(text, truncate=True) for text in texts]
    assert_close([result.values for result in pooler.run(requests)], expected)
    assert_close(pooler.run(requests[:1])[0].values, expected[0])


@pytest.mark.parametrize(
    ("checkpoint", "extra"),
    [("sentence-transformers/all-MiniLM-L6-v2", "long " * 300), ("intfloat/e5-small-v2", "")],
    ids=["minilm", "e5"],
)
def test_embeddings_are_the_same_alone_and_among_others(checkpoint, extra):
    texts = [*TEXTS, extra]
    with opened(checkpoint, "embed") as pooler:
        assert_texts_give(pooler, texts, embeddings(checkpoint, texts, batch_size=1))


def test_a_rerankers_scores_are_the_same_alone_and_among_others():
    checkpoint = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query = "What is the capital of France?"
    expected = rerank_scores(checkpoint, query, TEXTS)
    with opened(checkpoint, "rerank") as pooler:
        assert_close(pooler.run([PoolingRequest(query=query, documents=TEXTS)])[0].values, expected)
        (alone,) = pooler.run([PoolingRequest(query=query, documents=TEXTS[:1])])
        assert_close(alone.values, expected[:1])


def test_a_classifiers_scores_are_the_same_alone_and_among_others():
    checkpoint = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = softmax(class_logits(checkpoint, TEXTS), axis=1)
    with opened(checkpoint, "classify") as pooler:
        assert_texts_give(pooler, TEXTS, expected)
