"""What `verify` compares a model that pools with: plain transformers, then its recipe.

It takes one text at a time, and shares no arithmetic with the executor.
"""

import math
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from ..api.pooling import PoolingRequest
from ..checkpoint.modules import Module
from ..checkpoint.recipe import Activation, Dense, Pooling, Recipe, Stage, Truncate
from ..checkpoint.tasks import T5_TYPES


def class_for(recipe: Recipe, config: Any) -> Any:
    if not recipe.pooling:
        return transformers.AutoModelForSequenceClassification
    if config.model_type in T5_TYPES:
        return transformers.AutoModelForTextEncoding
    return transformers.AutoModel


class PoolingReference:
    def __init__(self, model: Any, tokenizer: Any, recipe: Recipe, max_length: int) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._recipe = recipe
        self._max_length = max_length

    @torch.no_grad()
    def answer(self, request: PoolingRequest) -> Tensor:
        """For a text, or a query with one document."""
        recipe = self._recipe
        prompt = recipe.prompts.get(request.prompt_name or recipe.default_prompt, "")
        texts = [request.text_input or request.query or "", *(request.documents or ())]
        output = self._model(**self._encode(prompt, texts))
        if not recipe.pooling:
            return _activate(recipe.activation, output.logits[0])
        skips_prompt = prompt and not recipe.pools_prompt and not recipe.chat
        first = self._prompt_length(prompt) if skips_prompt else 0
        hidden = output.last_hidden_state[0]
        vector = torch.cat([_pool(kind, hidden, first) for kind in recipe.pooling])
        for stage in recipe.stages:
            vector = _apply(stage, vector)
        return vector

    def _encode(self, prompt: str, texts: list[str]) -> Any:
        if self._recipe.chat:
            roles = ["user"] if len(texts) == 1 else ["query", "document"]
            turns = [("system", prompt)] if prompt else []
            turns += zip(roles, texts, strict=True)
            messages = [{"role": role, "content": content} for role, content in turns]
            return self._tokenizer.apply_chat_template(messages, return_tensors="pt")
        texts = [prompt + texts[0], *texts[1:]]
        if self._recipe.lowercase:
            texts = [text.lower() for text in texts]
        limit = self._max_length
        return self._tokenizer(*texts, truncation=True, max_length=limit, return_tensors="pt")

    def _prompt_length(self, prompt: str) -> int:
        """Without the special token that would end it if it stood alone."""
        ids = self._encode(prompt, [""])["input_ids"][0].tolist()
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids)


def _activate(activation: Activation, logits: Tensor) -> Tensor:
    if activation == "softmax":
        return logits.softmax(0)
    return logits.sigmoid() if activation == "sigmoid" else logits


def _pool(kind: Pooling, hidden: Tensor, first: int) -> Tensor:
    """From [T, hidden] to [hidden], over the tokens from `first` on."""
    rows = hidden[first:]
    match kind:
        case "cls":
            return rows[0]
        case "lasttoken":
            return rows[-1]
        case "max":
            return rows.amax(0)
        case "mean":
            return rows.mean(0)
        case "mean_sqrt_len_tokens":
            return rows.sum(0) / math.sqrt(len(rows))
        case "weightedmean":
            weights = torch.arange(first + 1.0, len(hidden) + 1)
            return weights @ rows / weights.sum()


def _apply(stage: Stage, vector: Tensor) -> Tensor:
    if isinstance(stage, Truncate):
        return vector[: stage.size]
    if not isinstance(stage, Dense):
        return functional.normalize(vector, dim=0)
    file = Module("Dense", stage.folder).weights
    assert file, "the engine has loaded them"
    is_pickle = file.suffix == ".bin"
    stored = torch.load(file, "cpu", weights_only=True) if is_pickle else load_file(file)
    vector = stored["linear.weight"].float() @ vector + stored.get("linear.bias", 0)
    result: Tensor = getattr(torch.nn, stage.activation)()(vector)
    return result
