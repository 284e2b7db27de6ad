"""A stub's questions to the others."""

import asyncio
import gc
import os

from triton_lm.serving.peers import Peer, Peers


def test_a_question_that_an_unload_cancels_logs_nothing(caplog):
    async def cancel_a_question():
        peers = Peers(Peer(os.getpid(), "m", 1, "m_0", "load", 0))
        asked = asyncio.Event()

        async def keep_silent(connection):
            asked.set()
            await connection[0].read()

        peers.services["status"] = keep_silent
        async with peers.joined():
            question = asyncio.create_task(peers.ask_all([peers.me], "status"))
            await asked.wait()
            question.cancel()
            await asyncio.wait([question])
        assert question.cancelled()

    asyncio.run(cancel_a_question())
    gc.collect()  # asyncio reports a lost exception when its future is freed
    assert "never retrieved" not in caplog.text
