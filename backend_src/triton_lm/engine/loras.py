"""Brings the LoRAs of --lora-folder into slots. A request is scheduled once its LoRA has one.

It then holds that slot until it ends, even while it is preempted, and so keeps its version.
"""

import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from ..api.loras import FolderLora, ReadLora
from ..checkpoint.lora_folder import changed
from ..executor.interface import LoraSlots
from .request import EngineRequest

_WRITE_SECONDS = 0.005  # of copying between two steps
_IDLE_SECONDS = 0.005  # that an engine without steps waits for a read, and not for its messages


@dataclass(eq=False)
class _Slot:
    number: int
    version: str = ""  # of the LoRA that it holds whole
    users: set[int] = field(default_factory=set)  # by request id
    last_joined: float = 0


@dataclass
class _Load:
    """A LoRA is read before it gets a slot, so a bad one takes the place of no other."""

    version: str  # that its requests wait for
    reading: Future[ReadLora]
    read: ReadLora | None = None
    slot: _Slot | None = None
    writing: Iterator[None] | None = None


class LoraQueue:
    """LoRAs load one at a time, in the order of their first requests.

    While one finds no free slot, the slot that was joined least recently takes no new requests.
    So that one must come free, and requests for all other slots go on.
    """

    def __init__(self, slots: LoraSlots | None) -> None:
        self._memory = slots
        self._slots = [_Slot(number) for number in (slots.numbers if slots else ())]
        self.num_slots = len(self._slots)
        self._waiting: dict[int, tuple[EngineRequest, FolderLora]] = {}  # by id, oldest first
        self._load: _Load | None = None
        self._closed: _Slot | None = None
        self._failed: list[tuple[EngineRequest, BaseException]] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: EngineRequest, lora: FolderLora) -> None:
        self._waiting[request.id] = request, lora

    def remove(self, request_id: int) -> None:
        if self._waiting.pop(request_id, None) and not self._waiting:
            self._end_load()
        for slot in self._slots:
            slot.users.discard(request_id)

    def advance(self, in_flight: Collection[int], is_idle: bool) -> list[tuple[EngineRequest, str]]:
        """Load for a moment. Returns the requests that now have a `lora`, with its version.

        `in_flight` are the numbers that running steps read, maybe for requests that have ended.
        """
        if self._load and not self._waiting_for(self._load.version):
            self._end_load()
        started = self._start_requests()
        self._begin_load()
        if load := self._load:
            try:
                self._continue(load, in_flight, is_idle and not started)
            except Exception as error:
                for request in self._waiting_for(load.version):
                    self._fail(request, error)
                self._end_load()
        started += self._start_requests()
        self._begin_load()  # to be read during the next step
        return started

    def take_failed(self) -> list[tuple[EngineRequest, BaseException]]:
        failed = self._failed
        self._failed = []
        return failed

    def _start_requests(self) -> list[tuple[EngineRequest, str]]:
        open_slots = {slot.version: slot for slot in self._slots if slot is not self._closed}
        started = []
        for request, lora in list(self._waiting.values()):
            if slot := open_slots.get(lora.version):
                del self._waiting[request.id]
                request.lora = slot.number
                slot.users.add(request.id)
                slot.last_joined = time.monotonic()
                started.append((request, lora.version))
        return started

    def _begin_load(self) -> None:
        assert self._memory
        if self._load is None and self._waiting:
            _, lora = next(iter(self._waiting.values()))
            self._load = _Load(lora.version, self._memory.read(lora.name))

    def _end_load(self) -> None:
        if self._load:
            self._load.reading.cancel()
        self._load = None
        self._closed = None

    def _continue(self, load: _Load, in_flight: Collection[int], is_idle: bool) -> None:
        assert self._memory
        if load.read is None:
            if not wait([load.reading], _IDLE_SECONDS if is_idle else 0).done:
                return
            load.read = load.reading.result()
            self._follow_files(load, load.read.lora)
            is_held = any(slot.version == load.version for slot in self._slots)
            if is_held or not self._waiting_for(load.version):
                self._end_load()
                return
        load.slot = load.slot or self._empty_slot(in_flight)
        if load.slot is None:
            return
        load.writing = load.writing or self._memory.write(load.slot.number, load.read)
        deadline = time.monotonic() + _WRITE_SECONDS
        for _ in load.writing:
            if time.monotonic() > deadline:
                return
        load.slot.version = load.version
        self._end_load()

    def _follow_files(self, load: _Load, found: FolderLora) -> None:
        """If the files have changed, their requests get the new version.

        But a request's prompt is written already, so it fails if the chat style is another now.
        """
        for request in self._waiting_for(load.version):
            _, asked = self._waiting[request.id]
            if asked.style == found.style:
                self._waiting[request.id] = request, found
            else:
                self._fail(request, changed(found.name))
        load.version = found.version

    def _empty_slot(self, in_flight: Collection[int]) -> _Slot | None:
        """Evict the LoRA of a slot that nothing uses. If there is none, close a slot."""
        by_age = sorted(self._slots, key=lambda slot: slot.last_joined if slot.version else 0)
        for slot in by_age:
            if not slot.users and slot.number not in in_flight:
                slot.version = ""
                self._closed = None
                return slot
        self._closed = by_age[0]
        return None

    def _waiting_for(self, version: str) -> list[EngineRequest]:
        return [request for request, lora in self._waiting.values() if lora.version == version]

    def _fail(self, request: EngineRequest, error: BaseException) -> None:
        del self._waiting[request.id]
        self._failed.append((request, error))
