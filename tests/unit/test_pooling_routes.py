"""The gateway's routes for embeddings, reranking and classifying, below the server."""

import asyncio
import base64
import json
import threading

import numpy as np
import pytest

from tests.support.cl100k import ENCODING, loaded_by
from triton_lm.api.errors import RequestError
from triton_lm.gateway.app import ROUTES
from triton_lm.gateway.catalog import Served
from triton_lm.gateway.pooling import cl100k
from triton_lm.gateway.pooling.calls import ask
from triton_lm.gateway.pooling.exchange import respond
from triton_lm.gateway.signature import Input, Signature

EMBED, RERANK, CLASSIFY = "/v1/embeddings", "/v2/rerank", "/classify"
PAIR = {"query": "q", "documents": ["a"]}


def texts(route, **values):
    body = ROUTES[route].read(values)
    body.options()
    return asyncio.run(body.texts(0))


@pytest.mark.parametrize(
    ("route", "values", "message"),
    [
        (EMBED, {}, "input: is required"),
        (EMBED, {"input": []}, "input: must have 1 to 2048 items, got 0"),
        (EMBED, {"input": ["a"] * 2049}, "input: must have 1 to 2048 items, got 2049"),
        (EMBED, {"input": ["a", 1]}, "input[1]: must be a string"),
        (EMBED, {"input": ["a", "\ud800"]}, "input[1]: must be valid UTF-8"),
        (EMBED, {"input": [[1], [2, -1]]}, "input[1]: must be an integer"),
        (EMBED, {"input": [[1], "a"]}, "input[1]: must be a list"),
        (EMBED, {"input": [[1] * 151] * 2000}, "input: has 302000 token ids in all"),
        (EMBED, {"input": "a", "dimensions": 0}, "dimensions: must be greater"),
        (EMBED, {"input": "a", "encoding_format": "int8"}, "encoding_format: must be"),
        (EMBED, {"input": "a", "dimension": 2}, "dimension: is not a parameter"),
        (RERANK, PAIR | {"documents": "a"}, "documents: must be a list"),
        (RERANK, PAIR | {"documents": ["a", {"title": "b"}]}, "documents[1].text: is required"),
        (RERANK, PAIR | {"documents": [{"text": 1}]}, "documents[0].text: must be a string"),
        (RERANK, PAIR | {"query": "\ud800"}, "query: must be valid UTF-8"),
        (RERANK, PAIR | {"top_n": 0}, "top_n: must be greater"),
        (RERANK, PAIR | {"rank_fields": ["title"]}, "rank_fields: is not supported"),
        (RERANK, PAIR | {"max_tokens_per_doc": 9, "truncate": False}, "max_tokens_per_doc: contra"),
        (CLASSIFY, {"input": [1, 2]}, "input[0]: must be a string"),
        (CLASSIFY, {"input": "a", "use_activation": False}, "use_activation: is not supported"),
    ],
)
def test_a_wrong_body_is_refused_by_field_and_index(route, values, message):
    with loaded_by(lambda name: ENCODING), pytest.raises(RequestError) as refused:
        texts(route, **values)
    assert str(refused.value).startswith(message)


def test_ids_are_decoded_as_openais_or_refused():
    ids = ENCODING.encode("茶 or café")
    with loaded_by({"cl100k_base": ENCODING}.get):
        assert texts(EMBED, input=ids) == ["茶 or café"]
        assert texts(EMBED, input=[ids[1:-1], []]) == [" or caf", ""]
        for wrong in ([101, 7592, 102], ids[:1] + ids[3:]):
            with pytest.raises(RequestError, match=r"input\[1\]: token ids must spell a text"):
                texts(EMBED, input=[ids, wrong])


def test_without_the_vocabulary_ids_are_refused_until_it_loads(monkeypatch):
    gave_up = threading.Event()
    attempts = []

    def load(name):
        attempts.append(name)
        if len(attempts) > 1:
            return ENCODING
        gave_up.wait()
        raise OSError("no network")

    ids = ENCODING.encode("tea")
    with loaded_by(load):
        with monkeypatch.context() as impatient:
            impatient.setattr(cl100k, "_LOAD_SECONDS", 0.01)
            with pytest.raises(RequestError, match=r"send texts .* TIKTOKEN_CACHE_DIR"):
                texts(EMBED, input=ids)
        gave_up.set()
        with pytest.raises(RequestError, match="could not load"):
            texts(EMBED, input=ids)
        assert texts(EMBED, input=ids) == ["tea"]


@pytest.mark.parametrize("form", ["float", "base64"])
def test_a_large_reply_is_written_in_small_chunks_and_loses_no_bit(form):
    vectors = np.random.default_rng(0).normal(size=(300, 384)).astype(np.float32)
    body = ROUTES[EMBED].read({"input": "a", "encoding_format": form})

    async def read():
        response = await respond(body.reply({"embedding": vectors}, "m"), vectors.nbytes)
        return [chunk async for chunk in response.body_iterator]

    chunks = asyncio.run(read())
    assert max(map(len, chunks)) < 300_000 < sum(map(len, chunks))
    written = [item["embedding"] for item in json.loads(b"".join(chunks))["data"]]
    if form == "base64":
        written = [np.frombuffer(base64.b64decode(each), "<f4") for each in written]
    assert np.array_equal(written, vectors)


@pytest.mark.parametrize(
    ("values", "message"),
    [({"truncate": True}, "truncate: is not supported"), ({}, "dimensions: is required")],
)
def test_a_graph_is_asked_only_for_what_it_declares(values, message):
    inputs = {"text_input": Input(np.object_, (1,), False), "dimensions": Input(int, (1,), False)}
    graph = Served("g", "g", signature=Signature(inputs, frozenset({"embedding"})))
    with pytest.raises(RequestError, match=message):
        asyncio.run(ask(None, graph, ROUTES[EMBED].read({"input": "a", **values}), 0))
