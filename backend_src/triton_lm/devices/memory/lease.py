"""One model's dealings with the other models on its cards."""

import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import torch

from ...api.errors import SetupError, first_line
from ...api.settings import Device, format_size
from ...logs import log
from . import driver
from .ledger import Ledger
from .plan import Card, Holder, NoRoomError, Wants

_SHRINK_SECONDS = 120  # a holder first finishes the requests that are too long for its new size
# Shrinking a cache pauses its model, so a load asks only if it has less than this of its share.
_ENOUGH = 0.75
_BESIDE_WEIGHTS = 2 << 30  # about the most that a model holds in its CUDA context and its graphs


class Lease:
    """`devices` are those on which the model may lie. On any other, it only measures what is free.

    `mirrors` are the GPUs of this machine's other ranks. Each holds as much as rank 0's own, so
    rank 0 deals for them all.
    """

    def __init__(self, name: str, devices: Sequence[Device], mirrors: Sequence[int] = ()) -> None:
        self._key = secrets.token_hex(8)
        self._mirrors = mirrors
        self.blank = Holder(name, os.getpid())
        ids = {device: driver.card_id(device) for device in (*devices, *mirrors)}
        # Everyone takes the turns in the order of the ids, so no two wait for each other.
        self._ledgers = {
            device: Ledger(ids[device], self._key)
            for device in sorted(ids, key=ids.__getitem__)
            if ids[device]
        }
        self._measured: set[Device] = set()
        self._most_room: dict[Device, int] = {}

    def is_shared(self, device: Device) -> bool:
        return device in self._ledgers

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Inside, no other model takes memory on these cards, and an error says who holds it."""
        with ExitStack() as turns:
            for device, ledger in self._ledgers.items():
                if not turns.enter_context(ledger.turn(wait=False)):
                    log.info("waiting for another model to load on GPU %s", device)
                    turns.enter_context(ledger.turn(wait=True))
            try:
                yield
            except (SetupError, torch.OutOfMemoryError) as error:
                shared = [device for device in self._ledgers if device in self._measured]
                if not (shared and _is_for_lack_of_memory(error)):
                    raise
                accounts = [self._account(device) for device in shared]
                raise NoRoomError(". ".join([first_line(error), *accounts])) from error

    @contextmanager
    def turn_if_free(self) -> Iterator[bool]:
        """Yields whether this model may take more memory now."""
        with ExitStack() as turns:
            ledgers = self._ledgers.values()
            has_turn = False
            with suppress(OSError):  # someone has removed the files
                has_turn = all(turns.enter_context(ledger.turn(wait=False)) for ledger in ledgers)
            yield has_turn

    def card(self, device: Device) -> Card:
        """With mirrors, the one of them that has the least to give."""
        return min(map(self._card, self._with_mirrors(device)), key=lambda card: card.obtainable)

    def make_room(self, needs: Mapping[Device, Holder]) -> None:
        """Inside `loading`: have the other caches shrink until this model can have its share."""
        asked = []
        for device, holder in self._on_ledgers(needs).items():
            card = self._card(device).with_holder(self._key, holder)
            wanted = max(_ENOUGH * card.shares()[self._key], holder.wants.context, 1)
            if card.available_to(self._key) < wanted:
                self._ledgers[device].write(replace(self.blank, asks=card.asks_of(self._key)))
                asked.append(device)
        for device in asked:
            self._wait_for_shrinking(device)

    def available(self, device: Device, holder: Holder) -> int:
        """The largest cache that this model may have there now."""
        sizes = []
        for place in self._with_mirrors(device):
            card = self._card(place).with_holder(self._key, holder)
            # A cache grows into what our other models leave, and never into other programs' memory.
            others = (other for key, other in card.holders.items() if key != self._key)
            room_alone = card.room + sum(o.weights + o.working + _BESIDE_WEIGHTS for o in others)
            excess = max(0, card.room - self._most_room.setdefault(place, room_alone))
            sizes.append(replace(card, free=card.free - excess).available_to(self._key))
        return min(sizes)

    def asked_size(self, device: Device) -> int | None:
        """The size to which a model that is loading has asked this one's cache to shrink."""
        ledgers = (self._ledgers[d] for d in self._with_mirrors(device) if self.is_shared(d))
        asks = (holder.asks for ledger in ledgers for holder in ledger.read().values())
        return min((sizes[self._key] for sizes in asks if self._key in sizes), default=None)

    def publish(self, holdings: Mapping[Device, Holder]) -> None:
        """Tell the others what this model holds."""
        holdings = self._on_ledgers(holdings)
        for device, ledger in self._ledgers.items():
            if device in holdings:
                try:
                    ledger.write(holdings[device])
                except OSError as error:  # no reason for a model that runs to stop
                    log.warning("other models cannot see what this one holds: %s", error)
            else:
                ledger.close()
        self._ledgers = {d: ledger for d, ledger in self._ledgers.items() if d in holdings}

    def close(self) -> None:
        for ledger in self._ledgers.values():
            ledger.close()

    def _with_mirrors(self, device: Device) -> list[Device]:
        return [device, *self._mirrors] if self.is_shared(device) else [device]

    def _on_ledgers(self, holdings: Mapping[Device, Holder]) -> dict[Device, Holder]:
        return {
            place: holder
            for device, holder in holdings.items()
            if self.is_shared(device)
            for place in self._with_mirrors(device)
        }

    def _card(self, device: Device) -> Card:
        self._measured.add(device)
        holders = self._ledgers[device].read() if self.is_shared(device) else {}
        if device in self._mirrors:
            return Card(*driver.total_and_free_from_outside(device), holders)
        return Card(*driver.total_and_free(device), holders)

    def _wait_for_shrinking(self, device: Device) -> None:
        deadline = time.monotonic() + _SHRINK_SECONDS
        announced = False
        while late := self._too_large(device):
            names = ", ".join(holder.name for holder in late)
            if time.monotonic() > deadline:
                raise NoRoomError(
                    f"the cache of {names} has not shrunk within {_SHRINK_SECONDS} seconds, as "
                    "happens while a very long request runs or a step hangs; load this model again"
                )
            if not announced:
                log.info("waiting for the cache of %s to shrink on GPU %s", names, device)
                announced = True
            time.sleep(0.1)

    def _too_large(self, device: Device) -> list[Holder]:
        """The holders that have yet to do as this model has asked, and still can."""
        holders = self._ledgers[device].read()
        asks = holders[self._key].asks
        return [
            holder
            for key, holder in holders.items()
            if holder.cache > asks.get(key, holder.cache) >= holder.wants.least
        ]

    def _account(self, device: Device) -> str:
        """A sentence that says who holds a card's memory."""
        card = self._card(device)
        ours = [holder for key, holder in card.holders.items() if key != self._key]
        parts = [
            f"{holder.name} (pid {holder.pid}) holds {format_size(holder.weights)} of weights and "
            f"{format_size(holder.cache)} of {'fixed ' if _is_fixed(holder.wants) else ''}cache"
            for holder in ours
        ]
        known = {self.blank.pid, *(holder.pid for holder in ours)}
        parts += [
            f"{name} (pid {pid}) holds {format_size(size)}"
            for pid, (name, size) in driver.programs(device).items()
            if pid not in known
        ]
        sizes = f"{format_size(card.total)}, of which {format_size(card.free)} is free"
        return f"GPU {device} has {sizes}: {'; '.join(parts) or 'no other holder is visible'}"


def _is_fixed(wants: Wants) -> bool:
    return wants.least == wants.most


def _is_for_lack_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    is_itself = isinstance(error, NoRoomError | torch.OutOfMemoryError)
    return is_itself or _is_for_lack_of_memory(error.__cause__)
