"""Joins the messages that a chat template would refuse or leave out if they stood apart."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from ..api.chat import Json
from .tags import random_digits

INSTRUCTING = ("system", "developer")
_QUESTION = {"role": "user", "content": "?"}
_EMPTY_ANSWER = {"role": "assistant", "content": ""}


class Turns:
    """The orders of roles that one template takes."""

    def __init__(self, render: Callable[[list[Json]], str]) -> None:
        """`render` gives "" for a chat that the template refuses."""

        def prints(role: str, *chats: str) -> bool:
            """Whether each chat's instructions and messages of `role` all come out."""
            for roles in map(str.split, chats):
                messages = [{"role": each, "content": random_digits()} for each in roles]
                text = render(messages)
                wanted = [m["content"] for m in messages if m["role"] in (role, *INSTRUCTING)]
                if not all(content in text for content in wanted):
                    return False
            return True

        # Samples tell nothing about a template that refuses even the simplest, as for a variable.
        self._is_known = prints("user", "user")
        self._takes_system = prints("system", "system user")
        self._must_alternate = not prints("user", "user user")
        self._takes_empty_answer = bool(render([_QUESTION, _EMPTY_ANSWER, _QUESTION]))
        # The instructing roles that can follow another instruction, and those that can come later.
        self._second = {role for role in INSTRUCTING if prints(role, f"system {role} user")}
        self._late = {
            role
            for role in INSTRUCTING
            if prints(role, f"system user assistant {role} user", f"system user {role} user")
        }

    def arranged(self, messages: Sequence[Json]) -> list[Json]:
        """The same messages, if the template takes them as they are."""
        if not self._is_known:
            return list(messages)
        if not self._takes_empty_answer:  # which a model may give, and its client then sends back
            messages = [*(m for m in messages[:-1] if not _is_empty_answer(m)), messages[-1]]
        if not self._takes_instructions(messages):
            messages = self._with_one_instruction(messages)
        return _alternating(messages) if self._must_alternate else list(messages)

    def _takes_instructions(self, messages: Sequence[Json]) -> bool:
        roles = [message["role"] for message in messages]
        leading = list(takewhile(lambda role: role in INSTRUCTING, roles))
        late = {role for role in roles[len(leading) :] if role in INSTRUCTING}
        takes_leading = not leading or (self._takes_system and set(leading[1:]) <= self._second)
        return takes_leading and late <= self._late

    def _with_one_instruction(self, messages: Sequence[Json]) -> list[Json]:
        instruction = joined([m for m in messages if m["role"] in INSTRUCTING])
        rest = [m for m in messages if m["role"] not in INSTRUCTING]
        if self._takes_system:
            return [instruction, *rest]
        as_user = instruction | {"role": "user"}
        if rest and rest[0]["role"] == "user":
            return [joined([as_user, rest[0]]), *rest[1:]]
        return [as_user, *rest]


def joined(messages: Sequence[Json]) -> Json:
    """The first message, with the contents of all."""
    contents = [message["content"] for message in messages if message["content"]]
    return messages[0] | {"content": "\n\n".join(contents)}


def _alternating(messages: Sequence[Json]) -> list[Json]:
    runs: list[list[Json]] = []
    for message in messages:
        repeats = bool(runs) and runs[-1][-1]["role"] == message["role"]
        if repeats and _is_prose(message) and _is_prose(runs[-1][-1]):
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(joined, runs))


def _is_empty_answer(message: Json) -> bool:
    has_text = message["content"] or message.get("reasoning_content")
    return message["role"] == "assistant" and _is_prose(message) and not has_text


def _is_prose(message: Json) -> bool:
    has_calls = message.get("tool_calls") or message.get("function_call")
    return message["role"] in ("user", "assistant") and not has_calls
