"""The class `LLM`."""

import os
import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, overload

from ..api.errors import RequestError, SetupError
from ..cli.integrity import require_intact
from ..cli.models import default_name
from ..cli.pins import resolve_all
from ..frontend.async_engine import AsyncEngine
from ..frontend.offline import REQUEST_TIMEOUT, no_stream, offline_load, run_all
from .arguments import Row, ask_for, chat_rows, check_names, prompt_rows, read_settings
from .background import BackgroundEngine
from .results import Result, result_of

Prompt = str | list[int] | dict[str, Any]
Chat = list[dict[str, Any]]


class LLM:
    """A model in the server's engine, without the server. Threads may share one.

    `checkpoint` is a hub id or a folder. `settings` are the flags of `triton-lm build`, as in
    `precision="int8"` or `lora={"sql": "./sql-lora"}`. A model that cannot load raises SetupError.
    """

    def __init__(self, checkpoint: str | os.PathLike[str], **settings: Any) -> None:
        given = read_settings(checkpoint, {"request_timeout": REQUEST_TIMEOUT, **settings})
        (self._settings,) = resolve_all(given, [given.checkpoint], settings.get("task"))
        if self._settings.task != "generate":
            task = self._settings.task
            raise SetupError(f"LLM needs a model that generates, and this one's task is {task}")
        require_intact(self._settings)
        load = offline_load(self._settings, default_name(given.checkpoint))
        self._background = BackgroundEngine(load)
        # At the program's exit, the kernel ends the engine's process.
        weakref.finalize(self, self._background.stop).atexit = False

    @overload
    def generate(self, prompts: Prompt, **parameters: Any) -> Result: ...
    @overload
    def generate(self, prompts: Iterable[Prompt], **parameters: Any) -> list[Result]: ...
    def generate(self, prompts: Any, *, raise_errors: bool = True, **parameters: Any) -> Any:
        """Continue one prompt, or each of several, whose results come in the same order.

        A prompt is a text, a list of token ids, or a dict with `text_input` and parameters of its
        own. `parameters` are the native inputs, such as `max_tokens` and `temperature`.
        The first RequestError stops the call, or with `raise_errors=False` is its prompt's result.
        """
        return self._complete(*prompt_rows(prompts), parameters, raise_errors)

    @overload
    def chat(self, messages: Chat, **parameters: Any) -> Result: ...
    @overload
    def chat(
        self, messages: Iterable[Chat | Mapping[str, Any]], **parameters: Any
    ) -> list[Result]: ...
    def chat(self, messages: Any, *, raise_errors: bool = True, **parameters: Any) -> Any:
        """As `generate`, for one list of messages or several.

        Each of several may be a dict with `messages` and parameters of its own.
        """
        return self._complete(*chat_rows(messages), parameters, raise_errors)

    def close(self) -> None:
        """Free the model's memory. Calls that are running, and later ones, raise RequestError."""
        self._background.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _complete(
        self, rows: list[Row], is_one: bool, shared: Row, raise_errors: bool
    ) -> Result | list[Result]:
        check_names(shared)
        for name in shared.keys() & {"text_input", "input_ids", "messages"}:
            raise RequestError(name, "is a prompt; give it as the first argument")
        results = [Result()] * len(rows)

        async def complete(engine: AsyncEngine, index: int) -> None:
            try:
                results[index] = await _result(engine, shared | rows[index])
            except RequestError as error:
                if not raise_errors and not engine.failure:
                    results[index] = Result(error=error.renamed({}))
                    return
                place = "" if is_one else f" (in the prompt at index {index})"
                raise RequestError(error.field, error.problem + place, error.code) from None

        indices = range(len(rows))
        self._background.call(
            lambda engine: run_all(indices, partial(complete, engine), self._settings)
        )
        return results[0] if is_one else results


async def _result(engine: AsyncEngine, row: Row) -> Result:
    ask = ask_for(row)
    try:
        update = await engine.generate(ask.requests, no_stream)
    except RequestError as error:
        raise error.renamed(ask.names) from None
    return result_of(ask.requests[0], update.grid[0])
