"""Turns OpenAI's token ids back into texts. LangChain sends those by default, whatever the model.

tiktoken reads the vocabulary from its cache. If it is not there, tiktoken downloads it once.
"""

import asyncio
import codecs
import threading
from concurrent.futures import Future
from functools import cache, partial

import tiktoken

from ...api.errors import RequestError
from ...api.request import INT32_MAX, Ids
from ...api.rules import check_limit, integer, many
from ...concurrency import off_loop
from ...logs import log

MAX_IDS = 300_000  # in one request, as at OpenAI
_LOAD_SECONDS = 15
_INSIDE_A_CHARACTER = bytes(range(0x80, 0xC0))  # UTF-8's continuation bytes
_SEND_TEXTS = "send texts (in LangChain, set check_embedding_ctx_length=False)"

ids = many(integer(0, INT32_MAX), MAX_IDS)


async def decode(inputs: list[Ids], size: int) -> list[str]:
    check_limit("input", "has {} token ids in all", sum(map(len, inputs)), MAX_IDS)
    encoding = await _encoding()
    return await off_loop(partial(_texts, encoding, inputs), size)


def _texts(encoding: tiktoken.Encoding, inputs: list[Ids]) -> list[str]:
    texts = []
    for index, one in enumerate(inputs):
        try:
            # LangChain cuts a long text between any two ids, so either end may split a character.
            data = encoding.decode_bytes(one)
            data = data[:3].lstrip(_INSIDE_A_CHARACTER) + data[3:]
            texts.append(codecs.getincrementaldecoder("utf-8")().decode(data, final=False))
        except (KeyError, UnicodeError):
            problem = f"token ids must spell a text in OpenAI's cl100k_base; {_SEND_TEXTS}"
            raise RequestError(f"input[{index}]", problem) from None
    return texts


async def _encoding() -> tiktoken.Encoding:
    loading = _loading()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(loading), _LOAD_SECONDS)
    except Exception:
        if loading.done():
            _loading.cache_clear()  # the next request tries again
        problem = "token ids need tiktoken's cl100k_base, which the gateway could not load"
        remedy = f"{_SEND_TEXTS}, or give the gateway a copy in TIKTOKEN_CACHE_DIR"
        raise RequestError("input", f"{problem}; {remedy}") from None


@cache
def _loading() -> Future[tiktoken.Encoding]:
    """tiktoken's download has no time limit. As a daemon, it cannot hold up the gateway's exit."""
    loading: Future[tiktoken.Encoding] = Future()
    loading.set_running_or_notify_cancel()  # so that a request that gives up cannot cancel it

    def load() -> None:
        try:
            loading.set_result(tiktoken.get_encoding("cl100k_base"))
        except Exception as error:
            log.warning("tiktoken could not load cl100k_base: %s", error)
            loading.set_exception(error)

    threading.Thread(target=load, daemon=True).start()
    return loading
