"""Serve Hugging Face language models on Triton Inference Server, or run them with `LLM`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .llm import LLM, Answer, RequestError, Result, SetupError, Token, ToolCall

__all__ = ["LLM", "Answer", "RequestError", "Result", "SetupError", "Token", "ToolCall"]


def __getattr__(name: str) -> Any:
    """Every process of a server imports this package, and none of them needs these names."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".llm", __name__), name)
