"""The Python API, which docs/offline.md describes. Import its names from `triton_lm`."""

from ..api.errors import RequestError, SetupError
from ..api.output import Token, ToolCall
from .model import LLM
from .results import Answer, Result

__all__ = ["LLM", "Answer", "RequestError", "Result", "SetupError", "Token", "ToolCall"]
