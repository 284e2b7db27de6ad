"""Finds out whether a model gives its hidden states, and takes a prompt as vectors."""

from array import array
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...api.errors import first_line
from ...logs import log
from ..embedded_prompt import STAND_IN, whole_prompt
from ..interface import VectorSupport
from ..runners.last_states import forward_with_states
from ..runners.runner import Runner
from ..step import Chunk, Embedded, ForwardInput

_TOKEN_IDS = [5, 6, 7, 8]
_FAILED = "a check at load has failed"
_TOLERANCE = 0.01  # of the logits' spread. Both ways should do the very same arithmetic


def check_vectors(runner: Runner) -> VectorSupport:
    """Call it while the runner has the self-check's cache."""
    findings = runner.loaded.findings
    if not findings.are_kept:
        findings.values["vectors"] = _find_support(runner)
    return VectorSupport(*findings.values["vectors"])


def _find_support(runner: Runner) -> VectorSupport:
    if runner.loaded.model.config.is_encoder_decoder:
        return VectorSupport("it is an encoder-decoder", "it is an encoder-decoder")
    support = VectorSupport("", "", largest_value=torch.finfo(runner.loaded.dtype).max)
    try:
        support = support._replace(hidden_size=_hidden_size(runner))
    except Exception as error:  # a model that we do not fit may fail in any way
        log.debug("the model gives no hidden states:", exc_info=True)
        runner.loaded.findings.discard()
        support = support._replace(no_hidden_states=f"{_FAILED}: {first_line(error)}")
    try:
        support = support._replace(embedding_size=_embedding_size(runner))
    except Exception as error:
        log.debug("the model takes no embeddings:", exc_info=True)
        runner.loaded.findings.discard()
        support = support._replace(no_embeddings=f"{_FAILED}: {first_line(error)}")
    return support


def _hidden_size(runner: Runner) -> int:
    inputs = replace(_step(_TOKEN_IDS), hidden_rows=np.arange(len(_TOKEN_IDS)))
    _, states = forward_with_states(runner, inputs, None)
    _, hidden_size = states.shape
    return hidden_size


def _embedding_size(runner: Runner) -> int:
    """A step's vectors replace the embedding's output. That must be what `inputs_embeds` does."""
    model = runner.loaded.model
    token_ids = torch.tensor([_TOKEN_IDS], device=runner.loaded.device)
    vectors: Tensor = model.get_input_embeddings()(token_ids)

    def as_embeddings(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"input_ids": None, "inputs_embeds": vectors}

    # The two steps have different ids, so a model that also reads those fails.
    prompt = whole_prompt(vectors[0].float().cpu().numpy())
    stand_ins = [STAND_IN] * len(_TOKEN_IDS)
    ours = runner.forward(_step(stand_ins, prompt.cut(0, len(stand_ins)))).float().clone()
    with model.register_forward_pre_hook(as_embeddings, with_kwargs=True):
        stock = runner.forward(_step(_TOKEN_IDS)).float()
    spread = stock.nan_to_num(neginf=0).std().item()
    if not torch.allclose(ours, stock, rtol=0, atol=_TOLERANCE * spread):
        raise ValueError("the model does more with a token's id than look up its embedding")
    return vectors.shape[-1]


def _step(token_ids: list[int], embedded: Embedded | None = None) -> ForwardInput:
    chunk = Chunk(token_ids, 0, len(token_ids), array("q", [0]), embedded=embedded)
    return ForwardInput.of([chunk])
