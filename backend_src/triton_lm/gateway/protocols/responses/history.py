"""One request's dealings with the store: what it builds on, and what it leaves there."""

import json
from collections.abc import Iterable
from typing import Annotated

from pydantic import TypeAdapter

from ....api.images import MAX_BODY_BYTES, text_size
from ....api.rules import MAX_JSON_BYTES, check_limit
from ...store import Record, Store
from ..base import BY_TYPE, Json
from .items import Item, ItemReference

_ITEM: TypeAdapter[Item] = TypeAdapter(Annotated[Item, BY_TYPE])


class History:
    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._key = key
        self._previous: Record | None = None
        self._referenced: dict[str, bytes] = {}  # by id
        self._fetched: list[bytes] = []  # the JSON of both
        self._input = b"[]"

    def fetch(self, previous_id: str | None, given: Iterable[Item | ItemReference]) -> int:
        """Takes what the request names from the store, unparsed, and tells its size in bytes."""
        if previous_id:
            self._previous = self._store.get(self._key, previous_id, "previous_response_id")
            self._fetched += [self._previous.input, *self._previous.output.values()]
        for item in given:
            if isinstance(item, ItemReference):
                self._referenced[item.id] = self._store.get_item(self._key, item.id, "input")
                self._fetched.append(self._referenced[item.id])
        size = sum(map(len, self._fetched))
        check_limit("input", "builds on {} stored bytes with images", size, MAX_BODY_BYTES)
        return size

    def resolve(self, given: Iterable[Item | ItemReference]) -> list[Item]:
        """The whole conversation: the previous response's items, and then those given."""
        size = sum(map(text_size, self._fetched))
        check_limit("input", "builds on {} stored bytes", size, MAX_JSON_BYTES)
        items: list[Item] = []
        if self._previous:
            items += map(_ITEM.validate_python, json.loads(self._previous.input))
            items += map(_parsed, self._previous.output.values())
        for item in given:
            if isinstance(item, ItemReference):
                items.append(_parsed(self._referenced[item.id]))
            else:
                items.append(item)
        return items

    def note_input(self, items: Iterable[Item]) -> None:
        """Apart from `save`, which may run on the event loop, because the input can be large."""
        self._input = _written([item.model_dump(exclude_none=True) for item in items])

    def save(self, response: Json) -> None:
        output = {item["id"]: _written(item) for item in response["output"]}
        self._store.put(self._key, response["id"], Record(_written(response), self._input, output))


def _written(value: object) -> bytes:
    # An item that no message shows has not been checked for lone surrogates.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def _parsed(item: bytes) -> Item:
    return _ITEM.validate_python(json.loads(item))
