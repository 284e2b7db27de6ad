"""The graphs in examples/ensembles."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.reference import SMOL, reference
from tests.support.server import eventually

MODEL = "smollm2-135m-instruct"
QUESTION = "Why is the sky blue?"


@functools.cache
def expected_answer():
    model = reference(SMOL)
    messages = [
        {"role": "system", "content": "Answer in one sentence."},
        {"role": "user", "content": QUESTION},
    ]
    prompt = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return model.decode(model.greedy(prompt, 12)).upper()


def test_template_model_and_post_processing(server):
    reply = server.infer("ask", question=QUESTION, max_tokens=12)
    assert (reply["answer"].item(), reply["finish_reason"].item()) == (expected_answer(), "length")
    with pytest.raises(InferenceServerException, match="exceed the context of 8192"):
        server.infer("ask", question=QUESTION, max_tokens=9000)


def test_the_same_graph_streams(server):
    chunks = list(server.stream("ask-stream", question=QUESTION, max_tokens=12, stream=True))
    assert len(chunks) > 3
    assert "".join(chunk["answer"].item() for chunk in chunks) == expected_answer()


def test_a_graph_over_ids_gets_log_probs_that_no_input_asked_for(server):
    model, prompts = reference(SMOL), ["Water is", "The tallest mountain on Earth is"]
    reply = server.infer("over-ids", prompt=[[each] for each in prompts], max_tokens=[[3], [6]])
    for row, (prompt, count) in enumerate(zip(prompts, (3, 6), strict=True)):
        ids = model.greedy(prompt, count)
        assert reply["completion"][row, 0] == model.decode(ids)
        assert reply["log_probs"][row, 0, :count] == pytest.approx(
            model.chosen(prompt, ids), abs=1e-3
        )
    assert server.infer("over-ids", prompt="Water is", max_tokens=0)["completion"].item() == ""


def test_two_hundred_ensemble_calls_share_the_engines_batch(server):
    inputs = server.tensors("over-ids", {"prompt": "1,", "max_tokens": 12})
    with ThreadPoolExecutor(200) as pool:
        calls = [pool.submit(server.grpc.infer, "over-ids", inputs) for _ in range(200)]
        eventually(lambda: server.metric("requests_running", MODEL) == 200)
    answers = {call.result().as_numpy("completion").item().decode() for call in calls}
    assert answers == {reference(SMOL).decode(reference(SMOL).greedy("1,", 12))}
