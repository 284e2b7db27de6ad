"""Gives a model the vectors that stand in place of some of a step's tokens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...layers.edits import Edits
from ...loading.loaded import LoadedModel
from ..step import Floats, Ints
from ..transfer import upload

# Qwen3-VL's text model adds one more vector to an image's token after each of its first layers.
DEEP_VECTORS = "deepstack_visual_embeds"
_DEEP_PLACES = "visual_pos_masks"


def give_vectors(loaded: LoadedModel, places: Ints, vectors: Floats, edits: Edits) -> None:
    """Until `edits` are undone, these replace the embeddings. See Embedded."""
    rows = upload(places, loaded.device)
    first, *deeper = upload(vectors, loaded.device).to(loaded.dtype).unbind(1)

    def replace(module: Any, args: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_copy(1, rows.to(embeddings.device), first[None].to(embeddings))

    def add_deeper(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        num_tokens = kwargs["inputs_embeds"].shape[1]
        is_given = torch.zeros((1, num_tokens), dtype=torch.bool, device=loaded.device)
        return args, kwargs | {
            _DEEP_PLACES: is_given.index_fill(1, rows, True),
            DEEP_VECTORS: deeper,
        }

    edits.enter_context(loaded.model.get_input_embeddings().register_forward_hook(replace))
    if deeper:
        text_model = loaded.model.get_decoder()
        edits.enter_context(text_model.register_forward_pre_hook(add_deeper, with_kwargs=True))


def give_axes(loaded: LoadedModel, positions: Ints, edits: Edits) -> None:
    """Until `edits` are undone, a model with several axes has these positions, [axes, T]."""
    if len(positions) == 1:
        return
    given = {"position_ids": upload(np.ascontiguousarray(positions[:, None]), loaded.device)}

    def replace(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | given

    edits.enter_context(loaded.model.register_forward_pre_hook(replace, with_kwargs=True))
