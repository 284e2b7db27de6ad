"""How a checkpoint that does not generate turns a text's hidden states into its result."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class Dense(NamedTuple):
    """A linear layer of sentence-transformers."""

    folder: Path  # with its weights, `linear.weight` and maybe `linear.bias`
    activation: str  # the name of a class in torch.nn


class Normalize(NamedTuple):
    """Scales a vector to the length 1."""


@dataclass(frozen=True)
class Recipe:
    # For the executor. With no `pooling`, the checkpoint has a head for classifying sequences, and
    # the result is that head's logits.
    pooling: tuple[Pooling, ...] = ()  # their vectors are joined in this order
    stages: tuple[Dense | Normalize, ...] = ()  # applied after that

    # For the frontend.
    max_length: int | None = None  # in tokens, if the files state one
    lowercase: bool = False
    prompts: dict[str, str] = field(default_factory=dict)  # by name, put before a text
    default_prompt: str = ""  # a name among those
    pools_prompt: bool = True  # whether a prompt's tokens count in the pooling
    labels: tuple[str, ...] = ()
    activation: Literal["identity", "sigmoid", "softmax"] = "identity"  # from logits to scores
