"""Sends the calls of a modeling file to the step that is running. Outside one, nothing changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from ....loading.self_check import Unsupported
from .step import Step

IMPLEMENTATION = "triton_lm_sparse"  # our name among transformers' attention functions
_SELECTIONS = ("select_indexer_tokens", "select_compression_indices")
_FUNCTIONS = (
    *_SELECTIONS,
    *("prepare_indexer_keys", "prepare_compression_groups", "compress_kv"),
    *("build_attention_mask_from_topk", "build_selection_mask"),
)

_current: ContextVar[Step | None] = ContextVar("the sparse runner's step", default=None)


@contextmanager
def running(step: Step) -> Iterator[None]:
    token = _current.set(step)
    try:
        yield
    finally:
        _current.reset(token)


def route_functions(file: ModuleType) -> None:
    """For good, since a fusion gives a module a copy of its file's globals."""
    if not any(hasattr(file, name) for name in _SELECTIONS):
        raise Unsupported("its indexer chooses tokens in a way that has no kernel")
    for name in _FUNCTIONS:
        function = getattr(file, name, None)
        if function and not isinstance(function, partial):
            setattr(file, name, partial(_call, name, function))


def _call(name: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    step = _current.get()
    if step is None:
        return stock(*args, **kwargs)
    if name == "compress_kv":  # the model's own pooling, which needs only its groups' positions
        kv, gate, position_bias, _ = args
        return stock(kv, gate, position_bias, step.group_counts(kv, len(position_bias)), **kwargs)
    return getattr(step, name)(*args, **kwargs)


def hand_over_step(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A hook before an attention module, which makes the step its cache."""
    given: dict[str, Any] = {"cache": _current.get()}
    masks = kwargs.get("attention_mask")
    if isinstance(masks, dict):  # DeepSeek V4 extends its window's mask, so it needs one
        x: Tensor = kwargs["hidden_states"]
        given["attention_mask"] = masks | {"sliding_attention": x.new_empty((1, 1, x.shape[1], 0))}
    return args, kwargs | given


def _attention(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    step = _current.get()
    assert step, "only a sparse runner may call this model"
    return step.attention(*args, **kwargs)


AttentionInterface.register(IMPLEMENTATION, _attention)
