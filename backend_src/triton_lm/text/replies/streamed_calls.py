"""Gives out a call's arguments in pieces while its region is still open."""

from collections.abc import Mapping
from typing import NamedTuple

from ...api.chat import Json
from ...api.output import ToolCall
from ..stops import WITHOUT_STAND_INS
from .calls import CallSyntax, Ended, OpenCall, Unreadable, new_id
from .transcriber import Opened, Passed, Transcriber
from .untyped import UNREADABLE


class CallPiece(NamedTuple):
    """More of a call's arguments, but never their end. The call may yet prove malformed."""

    id: str
    name: str
    arguments: str


class StreamedCall(OpenCall):
    """Whole calls are read as `OpenCall` reads them, and take the id of the pieces that they fit.

    Clients take calls one after another. So where a region holds several, each is given out when
    the next one's arguments begin, and it stays a call even if the rest of its list is malformed.
    """

    def __init__(self, syntax: CallSyntax, schemas: Mapping[str, Json], text: str) -> None:
        super().__init__(syntax, schemas, text)
        self._transcriber: Transcriber | None = None
        self._start = 0  # of the body, from which the transcriber counts
        self._num_transcribed = 0  # characters of the text
        self._has_stopped = False
        self._id = ""  # of the call whose pieces are going out, if any
        self._name = ""
        self._pieces: list[str] = []
        self._passed: list[Passed] = []  # calls that are written, and not yet given out
        self._num_given = 0  # calls
        self._given_end = 0  # where the last of those ends in the text

    def news(self) -> list[ToolCall | CallPiece]:
        """What the text has added since the last time."""
        self._transcriber = self._transcriber or self._begin()
        if not self._transcriber:
            return []
        text = self.text[self._num_transcribed :]
        self._num_transcribed = len(self.text)
        # A stop string's stand-in is no part of a call, and would shift the positions in it.
        self._has_stopped |= text != text.translate(WITHOUT_STAND_INS)
        if self._has_stopped:
            return []
        found: list[ToolCall | CallPiece] = []
        for event in self._transcriber.push(text):
            if isinstance(event, Passed):
                self._passed.append(event)
            elif isinstance(event, Opened):
                try:
                    found += self._give_passed()
                except UNREADABLE:
                    self._has_stopped = True
                    break
                self._id = new_id()
                self._name = event.name
                self._pieces = []
            elif event:
                self._pieces.append(event)
                found.append(CallPiece(self._id, self._name, event))
        return found

    def cut(self) -> Ended:
        return Ended([Unreadable(self.text[self._given_end :])], "")

    def _begin(self) -> Transcriber | None:
        """None while the opening can still grow."""
        field = self._syntax.field
        opening = field.open_re.match(self.text)
        if not opening or field.open_re.fullmatch(self.text, partial=True):
            return None
        self._start = opening.end()
        self._num_transcribed = opening.end()
        return Transcriber(field, self._syntax.tags, self._schemas, opening.groupdict().get("name"))

    def _give_passed(self) -> list[ToolCall]:
        """Raises if one of them is malformed."""
        if not self._passed:
            return []
        calls = []
        for start, stop in self._passed:
            written = self.text[self._start + start : self._start + stop]
            if self._syntax.field.content == "python-call-list":
                written = f"[{written}]"
            calls += self._calls(written, {})
        self._num_given += len(calls)
        self._given_end = self._start + self._passed[-1].stop
        self._passed.clear()
        return [self._as_streamed(call) for call in calls]

    def _read(self, body_end: int, end: int) -> Ended:
        found, rest = super()._read(body_end, end)
        if sum(isinstance(part, ToolCall) for part in found) < self._num_given:
            # The list is malformed, after the calls that are out.
            end = max(end, self._given_end)
            return Ended([Unreadable(self.text[self._given_end : end])], self.text[end:])
        found = found[self._num_given :]
        if found and isinstance(found[0], ToolCall):
            found[0] = self._as_streamed(found[0])
        return Ended(found, rest)

    def _as_streamed(self, call: ToolCall) -> ToolCall:
        """A call that contradicts its pieces, as by repeating a key, goes out anew instead."""
        streamed_id = self._id
        self._id = ""
        fits = call.name == self._name and call.arguments.startswith("".join(self._pieces))
        return call._replace(id=streamed_id) if streamed_id and fits else call
