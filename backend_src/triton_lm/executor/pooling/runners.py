"""The two ways to run a step's texts: packed into one row, or one at a time."""

import inspect
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...kernels.paged import Layout, PackedBatch
from ...layers.edits import Edits
from ...loading.loaded import LoadedModel
from ...loading.self_check import Unsupported
from ..runners.positions import Positions
from ..runners.rotary_tables import RotaryTables
from ..transfer import upload
from .attention import IMPLEMENTATION, WITH_NOTES, WholeTextAttention
from .graphs import Graphs, flatten
from .pooler import Pooler
from .texts import Texts


class Result(NamedTuple):
    vectors: Tensor  # [S, size] in fp32
    hidden: Tensor  # from the last layer, for the self-check: [T, hidden], or the pooled rows


class OneByOne:
    name = "fallback"

    def __init__(self, loaded: LoadedModel, pooler: Pooler | None) -> None:
        """Without a pooler, the result is the logits of the model's head."""
        self._loaded = loaded
        self.pooler = pooler
        self._arguments = _without_cache(loaded.model)

    def run(self, texts: Texts) -> Result:
        model = self._loaded.model
        columns = upload(np.stack([texts.token_ids, texts.token_types]), self._loaded.device)
        states = []
        outputs = []
        with model.base_model.register_forward_hook(lambda _, __, out: states.append(out[0][0])):
            for token_ids, token_types in columns[:, None].split(texts.lengths.tolist(), 2):
                inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
                if _has_token_types(model):
                    inputs["token_type_ids"] = token_types
                outputs.append(model(**inputs, **self._arguments))
        hidden = torch.cat(states)
        if self.pooler:
            return Result(self.pooler(hidden, texts), hidden)
        return Result(torch.cat([output.logits for output in outputs]).float(), hidden)


class Packed:
    name = "packed"

    def __init__(self, loaded: LoadedModel, pooler: Pooler, num_blocks: int, edits: Edits) -> None:
        self.pooler = pooler
        self.attention = WholeTextAttention(loaded.kernels, num_blocks)
        self.graphs: Graphs | None = None
        self.drops_rows_after: nn.Module | None = None  # from there on, only pooled rows matter
        self._loaded = loaded
        self._stack = loaded.model.base_model
        self._arguments = _without_cache(self._stack)
        self._positions = Positions(self._stack)
        self._rotary = RotaryTables(loaded)
        # Nothing is padded, and looking for padding reads the ids on the host.
        self._stack.warn_if_padding_and_no_attention_mask = lambda *_: None
        config = loaded.model.config
        edits.set(config, "_attn_implementation", WITH_NOTES)
        self.run(Texts.of([[0] * min(2, loaded.context)]))
        config._attn_implementation = IMPLEMENTATION
        if not self.attention.layers:
            raise Unsupported("it computes its attention itself")

    def run(self, texts: Texts) -> Result:
        layout = self._lay_out(texts)
        if self.graphs and self.graphs.fits(layout):
            hidden = self.graphs.replay(layout, texts.token_types)
        else:
            flat = upload(flatten(layout, texts.token_types), self._loaded.device)
            hidden = self.forward(layout, flat)
        if self.drops_rows_after:
            hidden = hidden[: len(texts.lengths)]
            return Result(self.pooler.finish(hidden, texts), hidden)
        hidden = hidden[: len(texts.token_ids)]
        return Result(self.pooler(hidden, texts), hidden)

    def forward(self, layout: Layout, flat: Tensor) -> Tensor:
        """The last hidden states. `flat` has the token types, and then the layout's arrays."""
        token_types, arrays = flat.tensor_split([len(layout.token_ids)])
        batch = PackedBatch(layout, arrays)
        with self.attention.serving(batch), Edits() as edits:
            self._rotary.install(edits)
            inputs = self._positions.install(batch.token_ids, batch.model_positions, edits)
            if _has_token_types(self._stack):
                inputs["token_type_ids"] = token_types[None]
            if module := self.drops_rows_after:
                hook = module.register_forward_hook(lambda _, __, x: x[:, batch.logit_rows])
                edits.enter_context(hook)
            output = self._stack(input_ids=batch.token_ids[None], **inputs, **self._arguments)
        hidden: Tensor = output[0][0]
        return hidden

    def _lay_out(self, texts: Texts) -> Layout:
        layout = texts.layout
        if self.pooler.rows:
            layout = replace(layout, logit_rows=self.pooler.rows(texts))
        embeddings: Any = getattr(self._stack, "embeddings", None)
        if hasattr(embeddings, "create_position_ids_from_input_ids"):
            # RoBERTa does not count its padding token, which a text can spell out.
            is_counted = texts.token_ids != embeddings.padding_idx
            before = is_counted.cumsum() - is_counted
            positions = before - before[texts.starts].repeat(texts.lengths)
            layout = replace(layout, model_positions=positions)
        return layout


def _has_token_types(model: Any) -> bool:
    return bool(getattr(model.config, "type_vocab_size", 0) > 1)


def _without_cache(model: Any) -> dict[str, Any]:
    takes_it = "use_cache" in inspect.signature(model.forward).parameters
    return {"use_cache": False} if takes_it else {}
