"""Prompts of vectors, and transformers' hidden states."""

import numpy as np
import torch

from triton_lm.api.request import Request
from triton_lm.api.vectors import Vectors


def random_vectors(model, count, seed=0):
    """About as large as the model's own embeddings."""
    with torch.no_grad():
        own = model.get_input_embeddings()(torch.arange(10, 20))
    noise = np.random.default_rng(seed).standard_normal((count, own.shape[-1]), np.float32)
    return noise * own.std().item()


def ask(prompt, **settings):
    """The prompt is ids, or an array of vectors."""
    settings = {"max_tokens": 5, "ignore_eos": True, "return_hidden_states": True} | settings
    if isinstance(prompt, np.ndarray):
        return Request(input_embeddings=Vectors(prompt.shape[1], prompt.tobytes()), **settings)
    return Request(input_ids=tuple(prompt), **settings)


@torch.no_grad()
def stock_states(model, prompt, new):
    """The last hidden states and the logits, for a prompt and all of its answer but the end."""
    read = torch.tensor(new[:-1], dtype=torch.int64)
    if isinstance(prompt, np.ndarray):
        vectors = torch.cat([torch.from_numpy(prompt), model.get_input_embeddings()(read)])
        inputs = {"inputs_embeds": vectors[None]}
    else:
        inputs = {"input_ids": torch.cat([torch.tensor(prompt), read])[None]}
    output = model(**inputs, output_hidden_states=True, use_cache=False)
    return output.hidden_states[-1][0].numpy(), output.logits[0]


def require_stock(model, prompt, output, tolerance=1e-3):
    new = [token.id for token in output.tokens]
    states, logits = stock_states(model, prompt, new)
    chosen = logits.log_softmax(-1)[range(len(prompt) - 1, len(prompt) - 1 + len(new)), new]
    np.testing.assert_allclose([t.log_prob for t in output.tokens], chosen, atol=tolerance)
    if output.hidden_size:
        ours = np.frombuffer(output.hidden_states, np.float32).reshape(-1, output.hidden_size)
        np.testing.assert_allclose(ours, states, atol=tolerance)
