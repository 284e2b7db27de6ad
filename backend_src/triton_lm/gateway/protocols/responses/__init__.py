"""OpenAI's Responses API, read as a chat."""

from .body import ResponseBody
from .routes import stored_routes

__all__ = ["ResponseBody", "stored_routes"]
