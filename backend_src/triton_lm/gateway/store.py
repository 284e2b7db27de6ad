"""Keeps responses in memory, so that a later request can build on them."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..api.errors import brief
from .errors import Refusal

MAX_BYTES = 256 << 20  # for all keys together
MAX_IDLE_HOURS = 24
_OVERHEAD_BYTES = 512  # about what Python needs to hold and index a response, or one of its items

_Address = tuple[str, str]  # an API key's digest, and the id of a response or of an item


class Record(NamedTuple):
    """One response. It is kept as JSON text, whose size is known and which nobody can change."""

    response: bytes
    input: bytes  # a list of all the items that came before its output
    output: dict[str, bytes]  # its items, by id

    def size(self) -> int:
        texts = (self.response, self.input, *self.output.values())
        return sum(len(text) + _OVERHEAD_BYTES for text in texts)


@dataclass
class _Share:
    """What one key holds."""

    response_ids: OrderedDict[str, None] = field(default_factory=OrderedDict)  # oldest first
    num_bytes: int = 0


class Store:
    """When it is full, the key that holds the most loses its response that was used longest ago.

    So a key that holds less than an equal share loses nothing to others. Any thread may call this.
    """

    def __init__(
        self, max_bytes: int = MAX_BYTES, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._max_bytes = max_bytes
        self._clock = clock
        self._lock = threading.Lock()
        self._records: dict[_Address, Record] = {}
        self._last_used: OrderedDict[_Address, float] = OrderedDict()  # oldest first
        self._holders: dict[_Address, _Address] = {}  # each item's response
        self._shares: dict[str, _Share] = {}  # by key
        self._num_bytes = 0

    def put(self, key: str, response_id: str, record: Record) -> None:
        address = (key, response_id)
        with self._lock:
            self._records[address] = record
            self._last_used[address] = self._clock()
            self._holders |= {(key, item_id): address for item_id in record.output}
            share = self._shares.setdefault(key, _Share())
            share.response_ids[response_id] = None
            share.num_bytes += record.size()
            self._num_bytes += record.size()
            self._evict()

    def get(self, key: str, response_id: str, field: str) -> Record:
        """`field` is where the client has named the id."""
        with self._lock:
            self._evict()
            if (key, response_id) not in self._records:
                raise self._missing("response", response_id, field)
            return self._use((key, response_id))

    def get_item(self, key: str, item_id: str, field: str) -> bytes:
        with self._lock:
            self._evict()
            if (key, item_id) not in self._holders:
                raise self._missing("item", item_id, field)
            return self._use(self._holders[key, item_id]).output[item_id]

    def delete(self, key: str, response_id: str, field: str) -> None:
        with self._lock:
            self._evict()
            if (key, response_id) not in self._records:
                raise self._missing("response", response_id, field)
            self._remove((key, response_id))

    def _use(self, address: _Address) -> Record:
        self._last_used[address] = self._clock()
        self._last_used.move_to_end(address)
        key, response_id = address
        self._shares[key].response_ids.move_to_end(response_id)
        return self._records[address]

    def _evict(self) -> None:
        oldest_allowed = self._clock() - MAX_IDLE_HOURS * 3600
        while self._last_used:
            address, last_used = next(iter(self._last_used.items()))
            if last_used >= oldest_allowed:
                break
            self._remove(address)
        while self._num_bytes > self._max_bytes:
            key = max(self._shares, key=lambda key: self._shares[key].num_bytes)
            self._remove((key, next(iter(self._shares[key].response_ids))))

    def _remove(self, address: _Address) -> None:
        key, response_id = address
        record = self._records.pop(address)
        del self._last_used[address]
        for item_id in record.output:
            del self._holders[key, item_id]
        share = self._shares[key]
        del share.response_ids[response_id]
        share.num_bytes -= record.size()
        if not share.response_ids:
            del self._shares[key]
        self._num_bytes -= record.size()

    def _missing(self, kind: str, name: str, field: str) -> Refusal:
        """It is the same for another key's id, so that it does not tell which ids exist."""
        message = (
            f"{field}: the {kind} {brief(name)} is not in the store for this key. A response "
            f"leaves the store after {MAX_IDLE_HOURS} hours unused, when newer ones fill its "
            f"{self._max_bytes >> 20} MiB, when it is deleted, or when the gateway restarts, and "
            "never enters it if store is false. Send the whole history as input"
        )
        return Refusal(404, message, field, f"{kind}_not_found")
