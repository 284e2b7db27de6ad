"""Tensors in and out of a generating model."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.reference import reference
from tests.support.vectors import random_vectors, stock_states


@pytest.mark.parametrize("name", ["pieces", "pieces-unary"])
def test_ragged_embeddings_give_padded_hidden_states(server, pieces, name):
    model = reference(pieces).model
    prompts = [random_vectors(model, 21), random_vectors(model, 6, seed=1)]
    padded = np.full((2, *prompts[0].shape), np.nan, np.float32)
    padded[0] = prompts[0]
    padded[1, :6] = prompts[1]
    inputs = {"input_embeddings": padded, "max_tokens": [[3], [0]], "ignore_eos": [[True]] * 2}
    outputs = ["hidden_states", "output_ids"]
    (reply,) = server.stream(name, outputs, input_lengths=[[21], [6]], **inputs)
    expected = np.zeros((2, 1, 23, padded.shape[2]), np.float32)
    expected[0, 0] = stock_states(model, prompts[0], reply["output_ids"][0, 0].tolist())[0]
    expected[1, 0, :6] = stock_states(model, prompts[1], [])[0]
    np.testing.assert_allclose(reply["hidden_states"], expected, atol=1e-3)
    with pytest.raises(InferenceServerException, match=r"input_embeddings: has a NaN .* token 6"):
        list(server.stream(name, outputs, **inputs))


def test_a_streams_hidden_states_follow_each_other(server, pieces):
    prompt = [5, 6, 7]
    inputs = {"input_ids": prompt, "max_tokens": 40, "ignore_eos": True, "stream": True}
    chunks = list(server.stream("pieces", return_hidden_states=True, **inputs))
    new = np.concatenate([chunk["output_ids"][0, 0] for chunk in chunks]).tolist()
    states = np.concatenate([chunk["hidden_states"][0, 0] for chunk in chunks])
    expected, _ = stock_states(reference(pieces).model, prompt, new)
    np.testing.assert_allclose(states, expected, atol=1e-3)
