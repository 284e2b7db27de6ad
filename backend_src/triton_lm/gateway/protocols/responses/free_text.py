"""A custom tool takes free text. A model knows only functions, so it gets one with one string."""

import json
import re

from ..base import Json

_ARGUMENT = "input"
_OPENING = re.compile(rf'\s*\{{\s*"{_ARGUMENT}"\s*:\s*"')
_HIGH_SURROGATE = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
_CODE_UNIT = r"\\u[0-9a-fA-F]{4}"
# Of a JSON string. It stops before the closing quote, and before half an escape or half a pair.
_WHOLE_CHARACTERS = re.compile(
    rf'(?:[^"\\]+|\\["\\/bfnrt]|{_HIGH_SURROGATE}{_CODE_UNIT}|(?!{_HIGH_SURROGATE}){_CODE_UNIT})*'
)


def parameters(regex: str | None) -> Json:
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    if regex is not None:  # a schema's pattern may match anywhere, and this must match it all
        unanchored = re.sub(r"\A\^|(?<!\\)\$\Z", "", regex)
        text["pattern"] = f"^(?:{unanchored})$"
    return {
        "type": "object",
        "properties": {_ARGUMENT: text},
        "required": [_ARGUMENT],
        "additionalProperties": False,
    }


def to_arguments(text: str) -> str:
    return json.dumps({_ARGUMENT: text}, ensure_ascii=False)


def from_arguments(arguments: str) -> str:
    """An unguided model may misname the argument. Anything else goes to the tool as written."""
    values = json.loads(arguments)
    if len(values) == 1:
        (text,) = values.values()
    else:
        text = values.get(_ARGUMENT)
    return _encodable(text) if isinstance(text, str) else arguments


class TextReader:
    """Reads the text out of a call's arguments while they are being written."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_inside = False

    def read(self, piece: str) -> str:
        """The text that this piece adds."""
        self._unread += piece
        if not self._is_inside:
            if not (opening := _OPENING.match(self._unread)):
                return ""
            self._is_inside = True
            self._unread = self._unread[opening.end() :]
        characters = _WHOLE_CHARACTERS.match(self._unread)
        assert characters  # it can be empty
        self._unread = self._unread[characters.end() :]
        return _encodable(json.loads(f'"{characters[0]}"', strict=False))


def _encodable(text: str) -> str:
    """JSON can spell half a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()
