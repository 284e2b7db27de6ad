"""Models that pool, on the bare engine, against transformers and sentence-transformers."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTextEncoding

from tests.support.platforms import add_kernels
from tests.support.tiny import randomized, tiny_config
from triton_lm.api.errors import SetupError
from triton_lm.api.settings import Settings
from triton_lm.engine.request import EngineRequest
from triton_lm.engine.startup import open_core
from triton_lm.executor.pooling.pooler import pool
from triton_lm.executor.pooling.texts import Texts
from triton_lm.executor.step import Pooled

HEAD = AutoModelForSequenceClassification
# 0 is the padding token. The third is longer than the budget, and than any window.
PROMPTS = [[1, 7, 0, 9, 2], [5], list(range(4, 64)), [1, 30, 31, 2, 0], list(range(70, 93))]
LOCAL = {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}
SYMMETRIC = {"use_bidirectional_attention": True, "sliding_window": 9}


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda folder, task, **settings: stack.enter_context(
            open_core(Settings(str(folder), task=task, **{"max_batch_tokens": 32} | settings))
        )


def save(folder, model_type, auto=AutoModel, **config):
    torch.manual_seed(0)
    randomized(auto.from_config(tiny_config(model_type, **config))).save_pretrained(folder)
    return str(folder)


def add(core, prompts, first_id=0, call_id=0):
    for number, prompt in enumerate(prompts, first_id):
        core.add(EngineRequest(prompt, 0, number, call_id, pooled=Pooled(second_start=3)))


def finish(core):
    """Each request's vector or error, in the order in which they ended."""
    results = {}
    while core.busy:
        output = core.step()
        results |= {x.request_id: np.frombuffer(x.vector, np.float32) for x in output.sequences}
        results |= output.errors
    return results


def vectors(core, prompts=PROMPTS):
    add(core, prompts)
    results = finish(core)
    return np.stack([results[number] for number in range(len(prompts))])


@torch.no_grad()
def stock(model, prompts=PROMPTS):
    """The head's logits, or the mean of the hidden states."""
    rows = []
    for prompt in prompts:
        inputs = {"input_ids": torch.tensor([prompt])}
        if getattr(model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = (torch.arange(len(prompt)) >= 3).long()[None]
        output = model.eval()(**inputs)[0][0]
        rows.append(output.mean(0) if output.ndim == 2 else output)
    return torch.stack(rows).numpy()


@pytest.mark.parametrize(
    ("model_type", "auto", "config"),
    [
        ("xlm-roberta", HEAD, {}),
        ("modernbert", HEAD, {"classifier_pooling": "mean", **LOCAL}),
        ("llama", HEAD, {"num_labels": 1}),
        ("gemma3_text", AutoModel, SYMMETRIC),
    ],
)
def test_packed_results_are_the_stock_models(model_type, auto, config, tmp_path, start):
    save(tmp_path, model_type, auto, **config)
    core = start(tmp_path, "classify" if auto is HEAD else "embed", overlap="on")
    assert core.executor.info.fallbacks == []
    assert core.executor.runner.graphs
    assert core.executor.info.cache.size == 0
    together = vectors(core)
    np.testing.assert_allclose(together, stock(auto.from_pretrained(tmp_path)), atol=1e-4)
    alone = [vectors(core, [prompt])[0] for prompt in PROMPTS]
    np.testing.assert_allclose(together, alone, atol=1e-5)


@pytest.mark.parametrize(
    ("model_type", "auto"), [("mpnet", HEAD), ("t5", AutoModelForTextEncoding)]
)
def test_a_model_that_cannot_be_packed_says_so(model_type, auto, tmp_path, start):
    save(tmp_path, model_type, auto)
    core = start(tmp_path, "classify" if auto is HEAD else "embed")
    (fallback,) = core.executor.info.fallbacks
    assert f"one text at a time, for {model_type}" in fallback
    np.testing.assert_allclose(vectors(core), stock(auto.from_pretrained(tmp_path)), atol=1e-4)


@pytest.mark.parametrize(
    "kind", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
)
def test_each_pooling_leaves_out_an_instruction_as_its_library_does(kind):
    texts = Texts.of([[4] * 5, [4] * 3])
    texts.first_pooled[:] = 2
    hidden = torch.randn(8, 6, generator=torch.Generator().manual_seed(0))
    library = Pooling(6, kind, include_prompt=False)
    outputs = [library({"token_embeddings": x[None], "prompt_length": 2}) for x in hidden.split(5)]
    expected = torch.cat([output["sentence_embedding"] for output in outputs])
    torch.testing.assert_close(pool(kind, hidden, texts), expected)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save(tmp_path_factory.mktemp("bert"), "bert")


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_narrow_precisions_stay_near(precision, bert, start):
    core = start(bert, "embed", precision=precision)
    assert core.executor.info.fallbacks == []
    expected = stock(AutoModel.from_pretrained(bert))
    assert 1e-4 < np.linalg.norm(vectors(core) - expected) / np.linalg.norm(expected) < 0.05


def test_an_adapter_is_merged(bert, tmp_path, start):
    tuned = get_peft_model(AutoModel.from_pretrained(bert), LoraConfig(target_modules=["query"]))
    randomized(tuned.base_model.model.encoder.layer[0].attention.self.query.lora_B)
    tuned.save_pretrained(tmp_path)
    core = start(bert, "embed", adapter=str(tmp_path), eager=True)
    np.testing.assert_allclose(vectors(core), stock(tuned), atol=1e-4)


def test_a_wrong_kernel_is_dropped(bert, start, monkeypatch):
    add_kernels(monkeypatch, "cpu", gelu=lambda x, uses_tanh: x.relu())
    core = start(bert, "embed")
    (fallback,) = core.executor.info.fallbacks
    assert fallback.startswith("serving without the gelu kernel")
    np.testing.assert_allclose(vectors(core), stock(AutoModel.from_pretrained(bert)), atol=1e-4)


def test_a_missing_pooler_is_no_error_and_a_missing_head_is(bert, tmp_path, start):
    model = AutoModel.from_pretrained(bert, add_pooling_layer=False)
    model.save_pretrained(tmp_path)
    np.testing.assert_allclose(
        vectors(start(tmp_path, "embed", eager=True)), stock(model), atol=1e-4
    )
    model.config.architectures = ["BertForSequenceClassification"]
    model.config.save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=r"lacks .* classifier\.bias"):
        start(tmp_path, "classify")


def test_a_large_call_does_not_hold_up_a_small_one(bert, start):
    core = start(bert, "embed", eager=True)
    add(core, [PROMPTS[2]] * 8, call_id=1)
    add(core, [PROMPTS[2]], first_id=8, call_id=2)
    assert list(finish(core)) == [0, 8, *range(1, 8)]


def test_a_result_that_is_not_finite_fails_only_its_request(bert, start):
    core = start(bert, "embed")
    expected = vectors(core, [PROMPTS[0]])[0]
    core.executor.loaded.model.get_input_embeddings().matrix.values[8] = torch.nan
    for _ in range(2):  # the second step finds the first one's NaNs in the scratch
        add(core, [PROMPTS[0], [4, 8, 4, 4, 4, 4], PROMPTS[0]])
        results = finish(core)
        assert "not finite" in str(results[1])
        np.testing.assert_allclose([results[0], results[2]], [expected] * 2, atol=1e-5)
