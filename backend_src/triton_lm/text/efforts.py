"""Fits a request's reasoning effort to the levels that a chat template knows.

Clients send an effort that their user never chose, and each template knows a different few.
"""

from collections.abc import Callable
from typing import get_args

from ..api.chat import Effort, Json
from .template_inputs import efforts_for

_LEVELS: tuple[str, ...] = get_args(Effort)  # lowest first


class Efforts:
    def __init__(self, template: str, takes: Callable[[Json], bool]) -> None:
        """`takes` tells whether the template renders a chat with these variables."""
        self._has_switch = "enable_thinking" in template
        self._known = efforts_for(template, _LEVELS)
        if "reasoning_effort" in template:
            self._known = [level for level in self._known if takes(self._spelled(level))]

    def variables(self, effort: str) -> Json:
        """For the nearest known level. Of two that are as near, it is the higher."""

        def distance(level: str) -> int:
            return abs(_LEVELS.index(level) - _LEVELS.index(effort))

        # A request for some reasoning never turns it off.
        levels = [level for level in self._known if level != "none" or effort == "none"]
        return self._spelled(min(reversed(levels), key=distance, default=effort))

    def _spelled(self, level: str) -> Json:
        # Most templates have only the switch, and some that have both refuse the effort none.
        if self._has_switch and level == "none":
            return {"enable_thinking": False}
        return {"enable_thinking": level != "none", "reasoning_effort": level}
