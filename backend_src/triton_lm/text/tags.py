"""Keeps the tags of reasoning and tool loops, such as <tool_call>, as text in a user's message.

Templates search messages for these tags: Qwen3 takes a user's <tool_response> for a tool's result.
So the template is given a placeholder in the place of each, and never sees the tag.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..api.chat import Json

_ANSWER_TAG = re.compile(r"</?(?:\w+:)?(?:think|tool_calls?|function_calls|arg_key|arg_value)>")
_RESULT_TAG = re.compile(r"</?(?:\w+:)?tool_(?:response|result|output)>")
TAG = re.compile(f"{_ANSWER_TAG.pattern}|{_RESULT_TAG.pattern}")

# An assistant's tags are its own, and a system message may teach the model to write them.
_WRITES_ANSWER_TAGS = ("assistant", "system", "developer")
_PROSE_FIELDS = ("content", "reasoning_content", "reasoning", "thinking")


def random_digits() -> str:
    """A string that no message holds, and that survives filters such as `tojson` and `upper`."""
    return str(10**15 + secrets.randbelow(10**15))


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value, with `change` applied to its strings and its keys."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return value


class Placeholders:
    """The placeholders of one chat. `tags` are those that mean something to the checkpoint."""

    def __init__(self, tags: Sequence[str], reserved: Sequence[str] = ()) -> None:
        """`reserved` are more names, which are hidden wherever they are."""
        secret = random_digits()
        tags = [*tags, *reserved]
        self._reserved = "".join(f"|{re.escape(name)}" for name in reserved)
        self._by_tag = {tag: f"{secret}{number:04}" for number, tag in enumerate(tags)}
        self._tags = {placeholder: tag for tag, placeholder in self._by_tag.items()}
        self._placeholder = re.compile(f"({secret}[0-9]{{4}})")

    def hide(self, value: Any, tags: re.Pattern[str] = TAG) -> Any:
        def placeholder(tag: re.Match[str]) -> str:
            return self._by_tag.get(tag[0], tag[0])

        pattern = re.compile(tags.pattern + self._reserved)
        return map_strings(value, lambda text: pattern.sub(placeholder, text))

    def hide_in_message(self, message: Json) -> Json:
        """Only the template writes the tags of a result, and a call's arguments are never tags."""
        hidden: Json = self.hide(message)
        if message["role"] in _WRITES_ANSWER_TAGS:
            for name in message.keys() & _PROSE_FIELDS:
                hidden[name] = self.hide(message[name], _RESULT_TAG)
        return hidden

    def occur_in(self, text: str) -> bool:
        return bool(self._placeholder.search(text))

    def split(self, text: str) -> Iterator[tuple[str, bool]]:
        """The pieces of the true text, and whether each is a tag that was hidden."""
        for piece in self._placeholder.split(text):
            yield self._tags.get(piece, piece), piece in self._tags

    def restore(self, text: str) -> str:
        return "".join(piece for piece, _ in self.split(text))
