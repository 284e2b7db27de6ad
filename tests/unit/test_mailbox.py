"""A stream's replies reach the gateway on several gRPC streams, and so in any order."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_lm.api.errors import RequestError
from triton_lm.api.output import Output, Update
from triton_lm.contracts.relay import Reply
from triton_lm.gateway.mailbox import Mailbox

TEXT = "abcdef"


def reply(number):
    """The acknowledgement, and then a letter each."""
    if not number:
        return Reply("t", 0)
    return Reply("t", number, Update([[Output(1, text=TEXT[number - 1])]], number == len(TEXT)))


@given(st.permutations(range(1 + len(TEXT))), st.sets(st.integers(0, len(TEXT))))
def test_a_client_reads_the_text_in_order_and_the_ending_last(order, pauses):
    async def deliver(mailbox):
        for number in order:
            mailbox.put(reply(number))
            if number in pauses:
                await asyncio.sleep(0)

    async def read():
        mailbox, updates = Mailbox(), []
        delivering = asyncio.create_task(deliver(mailbox))
        while not (updates and updates[-1].final):
            updates += filter(None, [await mailbox.take()])
        await delivering
        return "".join(update.grid[0][0].text for update in updates)

    assert asyncio.run(read()) == TEXT


def test_an_error_follows_the_text_that_has_come_and_waits_for_no_more():
    async def read():
        mailbox = Mailbox()
        for number in (0, 1, 3):
            mailbox.put(reply(number))
        mailbox.put(Reply.refusal("t", RequestError("\ud800", "is late", "UNAVAILABLE")))
        assert (await mailbox.take()).grid[0][0].text == "a"
        await mailbox.take()

    with pytest.raises(RequestError, match="ud800: is late"):
        asyncio.run(read())


def test_a_reply_that_never_comes_fails_the_reader_and_leaves_the_call_to_be_stopped(monkeypatch):
    monkeypatch.setattr("triton_lm.gateway.mailbox.GAP_SECONDS", 0)

    async def read():
        mailbox = Mailbox()
        mailbox.put(reply(1))
        with pytest.raises(RequestError, match="was lost"):
            await mailbox.take()
        return mailbox.has_ended

    assert not asyncio.run(read())
