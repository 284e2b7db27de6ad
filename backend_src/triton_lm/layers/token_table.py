"""Finds the layers that share a model's token table, and builds them anew on another format."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.reference.matrix import FloatMatrix, Matrix
from .edits import submodules
from .embedding import Embedding
from .linear import Linear, is_linear
from .lora import loras_of

Place = tuple[nn.Module, str, Any]  # a layer's parent, its name there, and the layer


class TokenTable(NamedTuple):
    matrix: Matrix
    users: list[Place]  # the embeddings that read it, and the output layers that are tied to it

    @property
    def weight(self) -> Tensor:
        """The floats, or else the codes."""
        return next(self.matrix.parameters())

    @property
    def is_tied(self) -> bool:
        return any(is_linear(layer) for _, _, layer in self.users)

    def layers_on(self, matrix: Matrix, dtype: torch.dtype, tolerance: float) -> list[Place]:
        """A layer for each user, that reads `matrix`.

        There are none if an embedding's rows would move by more than `tolerance` of their norm,
        as they do where its class does more than look them up and scale them.
        """
        ids = torch.randint(matrix.outputs, (1, 64), generator=torch.Generator().manual_seed(0))
        ids = ids.to(self.weight.device)
        new: dict[nn.Module, nn.Module] = {}
        for _, _, old in self.users:
            if is_linear(old):
                new[old] = Linear(matrix, old.bias, dtype, loras_of(old))
                continue
            expected = old(ids)
            scale = getattr(old, "embed_scale", None)
            scale = None if scale is None else expected.new_tensor(float(scale))
            new[old] = Embedding(matrix, torch.promote_types(expected.dtype, dtype), scale)
            error = (new[old](ids) - expected).float().norm()
            if not error <= tolerance * expected.float().norm():
                return []
        return [(parent, name, new[old]) for parent, name, old in self.users]


def token_embedding(model: Any) -> nn.Module | None:
    """None for a model that reads no tokens, such as a set of vision towers."""
    return model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None


def find_token_table(model: Any) -> TokenTable | None:
    embedding = token_embedding(model)
    if isinstance(embedding, Embedding):
        matrix = embedding.matrix
    elif isinstance(embedding, nn.Embedding):
        matrix = FloatMatrix(embedding.weight)
    else:
        return None
    weight = next(matrix.parameters())
    return TokenTable(matrix, [place for place in submodules(model) if _stores(place[2], weight)])


def _stores(module: nn.Module, weight: Tensor) -> bool:
    holds = isinstance(module, nn.Embedding | Embedding) or is_linear(module)
    return holds and any(held is weight for held in module.parameters())
