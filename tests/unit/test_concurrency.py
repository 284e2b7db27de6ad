"""Slow work holds up neither the event loop nor work of another size or kind."""

import asyncio
import threading

import pytest

from triton_lm.concurrency import SMALL, Turns, off_loop


@pytest.mark.parametrize(
    ("slow", "quick"),
    [
        ([(1000, "sandbox")] * 3, (1000, "sandbox")),
        ([(1 << 20, "sandbox")] * 4, (1000, "sandbox")),
        ([(1 << 20, "codec")], (2 * SMALL, "codec")),
        ([(2 * SMALL, "tokenizer")], (2 * SMALL, "codec")),
        ([(2 * SMALL, "codec")], (SMALL, "codec")),
    ],
)
def test_work_waits_only_for_work_of_its_own_class(slow, quick):
    release = threading.Event()

    async def race():
        waiting = [asyncio.create_task(off_loop(release.wait, *kind)) for kind in slow]
        await asyncio.sleep(0)
        try:
            assert await asyncio.wait_for(off_loop(lambda: "done", *quick), 30) == "done"
            assert not any(task.done() for task in waiting)
        finally:
            release.set()

    asyncio.run(race())


def test_streams_take_turns_in_order_and_leave_the_loop_to_other_work():
    events = []

    async def stream(turns, number):
        await turns.wait()
        events.append(number)

    async def other_work():
        for _ in range(200):
            events.append("other")
            await asyncio.sleep(0)

    async def race():
        turns = Turns()
        await asyncio.gather(other_work(), *(stream(turns, number) for number in range(64)))

    asyncio.run(race())
    assert [event for event in events if event != "other"] == list(range(64))
    runs = "".join(" " if event == "other" else "x" for event in events).split()
    assert max(map(len, runs)) <= 8
