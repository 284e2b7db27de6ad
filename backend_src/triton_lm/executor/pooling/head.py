"""Runs a checkpoint's own head for classifying sequences on the texts of a packed step.

The head expects a text in each row of its batch. So we pool for it, and then call the model with
texts of one token each, while its stack of layers only hands over those pooled states.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from ...layers.edits import Edits
from ..step import Ints
from .pooler import Pooler, first_rows, pool
from .texts import Texts


def possible_heads(model: Any) -> list[Pooler]:
    """One for each way in which transformers' heads pool. The self-check finds the right one."""
    pad_id = model.config.get_text_config().pad_token_id
    classify = partial(_classify, model)
    return [
        Pooler(classify, first_rows),
        Pooler(classify, partial(_last_before_padding, pad_id)),
        Pooler(lambda hidden, texts: classify(pool("mean", hidden, texts).to(hidden), texts)),
    ]


def _last_before_padding(pad_id: int | None, texts: Texts) -> Ints:
    """A causal model reads the last token that is not its padding token, which is often the EOS."""
    positions = np.where(texts.token_ids == pad_id, 0, texts.positions)
    last: Ints = np.maximum.reduceat(positions, texts.starts)
    return texts.starts + last


def _classify(model: Any, pooled: Tensor, texts: Texts) -> Tensor:
    stack = model.base_model
    states: Any = pooled[:, None]
    output = BaseModelOutputWithPoolingAndCrossAttentions(states, _own_pooler(stack, states))
    token_ids = torch.zeros(len(pooled), 1, dtype=torch.int64, device=pooled.device)
    with Edits() as edits:
        edits.set(stack, "forward", lambda *_, **__: output)
        edits.set(model.config.get_text_config(), "pad_token_id", 1)  # a batch needs to have one
        logits: Tensor = model(input_ids=token_ids).logits
    return logits.float()


def _own_pooler(stack: Any, states: Tensor) -> Any:
    """BERT keeps the first layer of its head inside the stack."""
    if getattr(stack, "pooler", None) is None:
        return None
    if hasattr(stack, "pooler_activation"):  # ALBERT
        return stack.pooler_activation(stack.pooler(states[:, 0]))
    return stack.pooler(states)
