"""Finds the parts of a call's updates that must fit a schema before they are sent."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from ..api.errors import RequestError
from ..api.output import Output, Update
from ..api.request import Request
from ..api.rules import json_object
from ..text import sandbox
from ..text.validation import validate
from .input_processor import ProcessedRequest

Check = Callable[[], None]  # raises a RequestError. It can take a second, so a thread runs it

_FIELD = "guided_decoding_guide"
_JSON_GUIDES = ("json", "json_schema")


def _has_schema(request: Request) -> bool:
    return bool(request.guided_tools) or request.guided_decoding_guide_type in _JSON_GUIDES


class Answers:
    """Follows one call's sequences."""

    def __init__(self, rows: list[ProcessedRequest]) -> None:
        self._rows = {number: row for number, row in enumerate(rows) if _has_schema(row.request)}
        # Both are by row and sequence.
        self._texts: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
        self._have_called: set[tuple[int, int]] = set()

    def checks(self, update: Update) -> list[Check]:
        """One for each guided call in the update, and for each JSON answer that it ends."""
        return [
            check
            for row in self._rows
            for index, output in enumerate(update.grid[row])
            for check in self._checks(row, index, output)
        ]

    def _checks(self, row: int, index: int, output: Output) -> Iterator[Check]:
        request = self._rows[row].request
        if output.tool_calls and request.guided_tools:
            self._have_called.add((row, index))
            for call in output.tool_calls:
                yield partial(_check_call, request, call.name, call.arguments)
        pieces = self._texts[row, index]
        pieces.append(output.text)
        if output.finish_reason != "stop" or (row, index) in self._have_called:
            return
        if request.must_call:
            problem = "the reply has no whole call, as when a stop token cuts it"
            raise RequestError("tool_choice", problem)
        if request.guided_decoding_guide_type in _JSON_GUIDES:
            answer = "".join(pieces).removeprefix(self._rows[row].text.echo)
            yield partial(_check_answer, request, answer)


def _check_answer(request: Request, text: str) -> None:
    guide = request.guided_decoding_guide
    schema = json_object(_FIELD, guide) if guide else {"type": "object"}
    work = partial(validate, text, schema, _FIELD, "the answer")
    sandbox.run(work, _FIELD, "checking the answer")


def _check_call(request: Request, name: str, arguments: str) -> None:
    functions = {tool["function"]["name"]: tool["function"] for tool in request.guided_tools}
    subject = f"the call of {name}"
    if name not in functions:
        raise RequestError("tools", f"{subject} is of no function that the request allows")
    work = partial(validate, arguments, functions[name].get("parameters") or {}, "tools", subject)
    sandbox.run(work, "tools", f"checking {subject}")
