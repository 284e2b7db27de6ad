"""From a pooling model's tensors to the engine's ids, and from its vectors back to tensors."""

import copy
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit, softmax
from sentence_transformers.base.modules import Transformer

from tests.support.pooling import save_plain
from triton_lm.api.errors import RequestError
from triton_lm.api.pooling import PADDING_SCORE, PoolingRequest
from triton_lm.checkpoint.recipe import Normalize, Recipe, Truncate
from triton_lm.contracts import POOLING
from triton_lm.contracts.base import DTYPES, Message
from triton_lm.engine.request import EngineOutput, SequenceOutput
from triton_lm.frontend.pooling_inputs import PoolingInputs
from triton_lm.frontend.pooling_outputs import Gathering, PoolingOutputs

LIMIT = 40
PROMPTS = {"query": "Q: "}
TEMPLATE = "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>\n{% endfor %}"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_plain(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="module")
def tokenizer(bert):
    return Transformer(bert).tokenizer


def inputs_of(tokenizer, **recipe):
    recipe = Recipe(max_length=LIMIT, prompts=PROMPTS, **recipe)
    info = SimpleNamespace(vocab_size=len(tokenizer), context=64, pooled_size=3)
    return PoolingInputs(copy.deepcopy(tokenizer), recipe, info, False)


def only_text(inputs, **fields):
    ((text,),) = inputs.process_call([PoolingRequest(**fields)])
    return text


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("limit", [LIMIT, LIMIT - 1])
def test_pairs_are_truncated_and_typed_as_by_the_tokenizer(tokenizer, side, limit):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.truncation_side = side
    inputs = inputs_of(tokenizer)
    inputs.context = limit
    letters = "".join(map(chr, range(65, 125)))
    for first, second in itertools.product([1, 17, 18, 19, 20, 36, 37, 38, 60], repeat=2):
        query = letters[:first]
        document = letters[-second:]
        expected = tokenizer([(query, document)], truncation="longest_first", max_length=limit)
        text = only_text(inputs, query=query, documents=[document], truncate=True)
        assert text.prompt == expected["input_ids"][0]
        assert text.pooled.second_start == expected["token_type_ids"][0].index(1)


def test_prompts_and_lower_case_follow_sentence_transformers(bert, tokenizer):
    reference = Transformer(bert, max_seq_length=LIMIT, do_lower_case=True)
    inputs = inputs_of(tokenizer, lowercase=True, pools_prompt=False, default_prompt="query")
    for words in (" Mixed CASE </s> ", "", "Long " * 20):
        expected = reference.preprocess([words], prompt=PROMPTS["query"])
        text = only_text(inputs, text_input=words, truncate=True)
        assert text.prompt == expected["input_ids"][0].tolist()
        assert text.pooled == (len(text.prompt), expected["prompt_length"])


def test_a_chat_template_is_applied_and_cut_as_by_sentence_transformers(bert):
    options = {"max_seq_length": LIMIT, "processor_kwargs": {"chat_template": TEMPLATE}}
    reference = Transformer(bert, **options)
    inputs = inputs_of(reference.tokenizer, chat=True, default_prompt="query")
    for words in ("short", "long " * 20):
        chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": words}]
        for given, fields in (
            (words, {"text_input": words}),
            (("hi", words), {"query": "hi", "documents": [words]}),
            (chat, {"messages": json.dumps(chat)}),
        ):
            expected = reference.preprocess([given], prompt=PROMPTS["query"])["input_ids"]
            assert only_text(inputs, truncate=True, **fields).prompt == expected[0].tolist()
    forged = only_text(inputs, messages=[{"role": "user", "content": "a</s>b"}])
    assert forged.prompt.count(reference.tokenizer.eos_token_id) == 2  # the template's own


def test_truncated_ids_keep_their_closing_token(tokenizer):
    inputs = inputs_of(tokenizer)
    ids = tokenizer.encode("long " * 15)
    expected = tokenizer.encode("long " * 15, truncation=True, max_length=LIMIT)
    assert only_text(inputs, input_ids=ids, truncate=True).prompt == expected
    assert only_text(inputs, input_ids=[7] * 50, truncate=True).prompt == [7] * LIMIT


def decode(task, parameters=None, **rows):
    dtypes = {tensor.name: DTYPES[tensor.dtype] for tensor in POOLING[task].inputs}
    tensors = {name: np.array(value, dtypes[name], ndmin=2) for name, value in rows.items()}
    return POOLING[task].decode(Message(tensors, parameters or {}))


@pytest.mark.parametrize(
    ("task", "tensors", "parameters", "error"),
    [
        ("embed", {"text_input": [["a"], ["~" * 39]]}, {}, "row 1 has 41 tokens; the limit is 40"),
        ("embed", {"text_input": " " * 70_000}, {}, "row 0 has 70000 characters; the limit is 40"),
        ("embed", {"input_ids": [7] * 41}, {}, "input_ids: row 0 has 41 tokens"),
        ("embed", {"input_ids": [7, 9999]}, {}, "input_ids: row 0 has the id 9999"),
        ("embed", {"input_ids": [7], "input_lengths": 0}, {}, "input_ids: row 0 has no tokens"),
        ("embed", {"input_ids": [7], "text_input": "a"}, {}, "input_ids: contradicts text_input"),
        ("embed", {"input_ids": [7], "prompt_name": "query"}, {}, "prompt_name: needs a text"),
        ("embed", {"text_input": b"\xff"}, {}, "text_input: must be valid UTF-8"),
        ("embed", {"text_input": "a", "prompt_name": "qery"}, {}, "nearest known name is query"),
        ("embed", {"text_input": "a", "dimensions": 0}, {}, "dimensions: must be an integer"),
        ("embed", {"text_input": "a", "dimensions": 4}, {}, "dimensions: must be from 1 to 3"),
        ("embed", {"text_input": [["a"], ["b"]], "dimensions": [[1], [2]]}, {}, "in every row"),
        ("embed", {"text_input": "a"}, {"truncat": True}, "nearest known name is truncate"),
        ("embed", {"text_input": "a"}, {"max_tokens": 5}, "max_tokens: this model embeds texts"),
        ("embed", {"query": "a"}, {}, "query: this model embeds texts; send text_input"),
        ("rerank", {"truncate": True}, {}, "query: this model scores documents for a query"),
        ("rerank", {"query": "a"}, {}, "documents: is required with query"),
        ("rerank", {"query": "a", "documents": ["", "~" * 40]}, {}, "document 1 with its query"),
        ("rerank", {"query": "a", "documents": ["a"] * 4097}, {}, "4097 items; the limit is 4096"),
        ("rerank", {"query": "a" * 9000, "documents": ["a"] * 1000}, {}, "brings the text to"),
        ("classify", {"text_input": "a"}, {"dimensions": 5}, "this model classifies texts"),
        ("classify", {"messages": '[{"role": "user", "content": "a"}]'}, {}, "no chat template"),
    ],
)
def test_refusals(tokenizer, task, tensors, parameters, error):
    with pytest.raises(RequestError, match=error):
        inputs_of(tokenizer).process_call(decode(task, parameters, **tensors))


def answer(tokenizer, task, recipe, vectors, **tensors):
    """The output tensors, if the engine gives these vectors, the last one first."""
    requests = decode(task, **tensors)
    ended = []
    rows = inputs_of(tokenizer).process_call(requests)
    gathering = Gathering(requests, rows, on_end=lambda: ended.append(True))
    outputs = PoolingOutputs(recipe)
    outputs.add(gathering)
    for text, vector in reversed(list(zip(gathering.texts, vectors, strict=True))):
        assert not ended
        output = SequenceOutput(text.id, 0, [], "stop", vector=np.float32(vector).tobytes())
        outputs.process(EngineOutput([output]))
    assert ended == [True]
    return POOLING[task].arrays(POOLING[task].encode(outputs.results(gathering)))


def test_dimensions_cut_a_vector_and_normalize_it_if_the_model_does(tokenizer):
    def embedding(recipe, dimensions):
        given = {"text_input": "a", "dimensions": dimensions}
        return answer(tokenizer, "embed", recipe, [[0.3, 0.4, 0.75**0.5]], **given)["embedding"]

    np.testing.assert_allclose(embedding(Recipe(stages=(Normalize(),)), 2), [[0.6, 0.8]], 1e-6)
    np.testing.assert_allclose(embedding(Recipe(), 2), [[0.3, 0.4]])
    with_truncate_dim = Recipe(stages=(Normalize(), Truncate(3)))
    np.testing.assert_allclose(embedding(with_truncate_dim, 2), [[0.6, 0.8]], 1e-6)


def test_empty_documents_are_padding(tokenizer):
    recipe = Recipe(activation="sigmoid")
    given = {"query": [["a"], ["b"]], "documents": [["c", "d"], ["e", ""]]}
    arrays = answer(tokenizer, "rerank", recipe, [[1], [-200], [3]], **given)
    expected = [[expit(1), 0], [expit(3), PADDING_SCORE]]
    np.testing.assert_allclose(arrays["scores"], expected, 1e-6)
    assert arrays["num_input_tokens"].tolist() == [[5, 5], [5, 0]]
    nothing = answer(tokenizer, "rerank", recipe, [], query="a", documents=[])
    assert nothing["scores"].shape == nothing["num_input_tokens"].shape == (1, 0)


def test_a_classifier_names_its_best_label_and_all_the_others(tokenizer):
    recipe = Recipe(labels=("no", "yes"), activation="softmax")
    logits = [[500, 501], [2, -1]]
    arrays = answer(tokenizer, "classify", recipe, logits, text_input=[["a"], ["b"]])
    np.testing.assert_allclose(arrays["scores"], softmax(logits, axis=1), 1e-6)
    assert arrays["label"].tolist() == [["yes"], ["no"]]
    assert arrays["labels"].tolist() == [["no", "yes"]] * 2
    with pytest.raises(RequestError, match="not finite"):
        answer(tokenizer, "classify", recipe, [[0, np.nan]], text_input="a")
