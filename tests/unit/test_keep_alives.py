"""A stream that waits says that it is alive, and a quick refusal still sets the status."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from triton_lm.api.errors import RequestError
from triton_lm.api.output import Output, Token, Update
from triton_lm.contracts.relay import Reply
from triton_lm.gateway import engines, exchange
from triton_lm.gateway.observing.record import Record
from triton_lm.gateway.protocols.completions import ChatBody
from triton_lm.gateway.protocols.responses import ResponseBody

CHAT = ChatBody.read({"messages": [{"role": "user", "content": "Hi"}], "stream": True})
RESPONSE = ResponseBody.read({"input": "Hi", "stream": True})
ACCEPTED = Reply("", 0)
REFUSED = Reply.refusal("", RequestError("tools", "is wrong"))


def set_interval(monkeypatch, seconds):
    for module in (exchange, engines):
        monkeypatch.setattr(module, "KEEP_ALIVE_SECONDS", seconds)


def update(number, **output):
    return Reply("", number, Update([[Output(1, **output)]], final="finish_reason" in output))


@asynccontextmanager
async def stream_of(body, *first):
    """A response's events, its keep-alive, and a function that gives it the engine's next reply."""
    connection, mailboxes = engines.Engines(triton=None), []

    async def receive(model, payload, mailbox):
        mailboxes.append(mailbox)
        for reply in first:
            mailbox.put(reply)

    connection._receive = receive  # so Triton is never asked
    ask = body.ask()
    writer = body.reply(ask, "model")
    updates = connection.generate("model", ask.requests, 0)
    response = await exchange._answer(ask, writer, updates, Record.of({}))
    yield response.body_iterator, writer.keep_alive, mailboxes[0].put
    await asyncio.gather(*connection._tasks, return_exceptions=True)  # no waking is left running


@pytest.mark.parametrize("first", [[ACCEPTED], []], ids=["accepted", "guided"])
def test_a_stream_that_waits_for_its_first_token_is_kept_alive(monkeypatch, first):
    async def run():
        async with stream_of(CHAT, *first) as (events, keep_alive, put):
            assert [await anext(events) for _ in range(3)] == [keep_alive()] * 3
            put(update(len(first), text="Hello", finish_reason="stop"))
            return "".join([event async for event in events])

    set_interval(monkeypatch, 0.01)
    text = asyncio.run(run())
    assert '"content": "Hello"' in text
    assert text.endswith("[DONE]\n\n")


def test_a_stream_whose_text_is_held_back_is_kept_alive(monkeypatch):
    async def run():
        async with stream_of(RESPONSE, update(0, text="Hello")) as (events, _, put):
            while "Hello" not in await anext(events):
                pass
            waiting, number = asyncio.ensure_future(anext(events)), 1
            while not waiting.done():
                put(update(number, tokens=[Token(7)]))
                number += 1
                await asyncio.sleep(0)
            put(update(number, finish_reason="stop"))
            return waiting.result(), "".join([event async for event in events])

    set_interval(monkeypatch, 0.01)
    sign_of_life, rest = asyncio.run(run())
    assert sign_of_life.endswith("\n\n")
    assert "response.completed" in rest


def test_a_stream_that_does_not_wait_has_no_keep_alive(monkeypatch):
    async def run():
        async with stream_of(CHAT, ACCEPTED) as (events, keep_alive, put):
            put(update(1, text="Hello", finish_reason="stop"))
            assert keep_alive() not in [event async for event in events]

    set_interval(monkeypatch, 3600)
    asyncio.run(run())


def test_a_refusal_sets_the_status_if_it_is_quick_and_is_an_event_otherwise(monkeypatch):
    async def run(*first):
        async with stream_of(CHAT, *first) as (events, _, put):
            put(REFUSED)
            return "".join([event async for event in events])

    set_interval(monkeypatch, 3600)
    with pytest.raises(RequestError, match="tools: is wrong"):
        asyncio.run(run(REFUSED))
    set_interval(monkeypatch, 0.01)
    assert "tools: is wrong" in asyncio.run(run())
