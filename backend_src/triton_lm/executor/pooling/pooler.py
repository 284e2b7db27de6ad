"""From the last hidden states to an embedding, as a sentence-transformers recipe says."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from ...api.errors import SetupError
from ...checkpoint.errors import explained
from ...checkpoint.recipe import Dense, Pooling, Recipe, Stage, Truncate
from ..step import Ints
from ..transfer import upload
from .texts import Texts


class Pooler(NamedTuple):
    """Makes [S, size] of a step's hidden states."""

    finish: Callable[[Tensor, Texts], Tensor]
    # If it reads one token of each text, this gives their rows, and `finish` takes only those.
    rows: Callable[[Texts], Ints] | None = None

    def __call__(self, hidden: Tensor, texts: Texts) -> Tensor:
        if self.rows:
            hidden = hidden[upload(self.rows(texts), hidden.device)]
        return self.finish(hidden, texts)


def first_rows(texts: Texts) -> Ints:
    positions: Ints = np.minimum(texts.first_pooled, texts.lengths - 1)
    return texts.starts + positions


def last_rows(texts: Texts) -> Ints:
    return texts.starts + texts.lengths - 1


_ROWS: dict[Pooling, Callable[[Texts], Ints]] = {"cls": first_rows, "lasttoken": last_rows}


def pool(kind: Pooling, hidden: Tensor, texts: Texts) -> Tensor:
    """From [T, hidden] to fp32 [S, hidden]. Texts are summed apart, so a NaN does not spread."""
    send = partial(upload, device=hidden.device)
    if kind in _ROWS:
        return hidden[send(_ROWS[kind](texts))].float()
    rows = (texts.positions >= texts.first_pooled.repeat(texts.lengths)).nonzero()[0]
    offsets = rows.searchsorted(texts.starts)
    bag = partial(functional.embedding_bag, send(rows), hidden.float(), send(offsets))
    if kind == "max":
        return bag(mode="max")
    weights = texts.positions[rows] + 1.0 if kind == "weightedmean" else np.ones(len(rows))
    owners = np.arange(len(offsets)).repeat(texts.lengths)[rows]
    totals = np.bincount(owners, weights)[owners]
    weights /= np.sqrt(totals) if kind == "mean_sqrt_len_tokens" else totals
    return bag(mode="sum", per_sample_weights=send(weights.astype(np.float32)))


def embedder(recipe: Recipe, device: torch.device) -> Pooler:
    """It computes in fp32, whatever the model's precision."""
    stages = [_function_of(stage, device) for stage in recipe.stages]
    rows = _ROWS.get(recipe.pooling[0]) if len(recipe.pooling) == 1 else None

    def finish(hidden: Tensor, texts: Texts) -> Tensor:
        parts = [hidden.float()] if rows else [pool(kind, hidden, texts) for kind in recipe.pooling]
        vectors = torch.cat(parts, 1)
        for stage in stages:
            vectors = stage(vectors)
        return vectors

    return Pooler(finish, rows)


def _function_of(stage: Stage, device: torch.device) -> Callable[[Tensor], Tensor]:
    if isinstance(stage, Dense):
        return _read_dense(stage, device)
    if isinstance(stage, Truncate):
        return lambda x: x[:, : stage.size].contiguous()
    return functional.normalize


def _read_dense(dense: Dense, device: torch.device) -> Callable[[Tensor], Tensor]:
    with explained(f"dense layer {dense.folder.name}"):
        if (file := dense.folder / "model.safetensors").exists():
            stored = load_file(file)
        else:
            stored = torch.load(dense.folder / "pytorch_model.bin", "cpu", weights_only=True)
        tensors = {name: tensor.to(device, torch.float32) for name, tensor in stored.items()}
        weight = tensors["linear.weight"]
        activation = getattr(torch.nn, dense.activation)()

    def apply(x: Tensor) -> Tensor:
        if x.shape[1] != weight.shape[1]:
            raise SetupError(
                f"the dense layer {dense.folder.name} takes {weight.shape[1]} values and is given "
                f"{x.shape[1]}; check that modules.json and the weights belong together"
            )
        y: Tensor = activation(functional.linear(x, weight, tensors.get("linear.bias")))
        return y

    return apply
