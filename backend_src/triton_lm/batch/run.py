"""Loads the model, and answers each line that the output lacks."""

import sys
from functools import partial

from tqdm import tqdm

from ..api.errors import RequestError, SetupError, as_request_error, brief
from ..engine.messages import Load
from ..frontend.admission import Admission
from ..frontend.async_engine import open_async_engine
from ..frontend.async_pooler import open_async_pooler
from ..frontend.offline import run_all
from ..gateway.errors import Refusal
from .input_file import Fault, InputFile, Line
from .output_file import OutputFile
from .routes import URLS, Routes

_LOG_SECONDS = 30  # between two drawings of the bar, where it goes to a file


async def run(load: Load, checkpoint: str, requests: InputFile, output: OutputFile) -> None:
    """`checkpoint` is as the user wrote it."""
    generates = load.settings.task == "generate"
    async with open_async_engine(load) if generates else open_async_pooler(load) as engine:
        answer = partial(_answer, engine, Routes(engine, load.model_name, checkpoint), output)
        with tqdm(
            total=requests.num_requests,
            initial=output.num_answered,
            unit="request",
            miniters=1,
            mininterval=0.1 if sys.stderr.isatty() else _LOG_SECONDS,
            smoothing=0,  # answers come in bursts
        ) as bar:

            async def advance(line: Line) -> None:
                await answer(line)
                bar.set_postfix_str(f"{output.num_failed} failed", refresh=False)
                bar.update()

            lines = (line for line in requests.lines() if not output.has(line))
            await run_all(lines, advance, load.settings, size=lambda line: line.size)


async def _answer(engine: Admission, routes: Routes, output: OutputFile, line: Line) -> None:
    if fault := line.fault or _unknown_url(line):
        error = _error(line, fault.code, str(fault.error), fault.error.field)
        output.add(line, status=None, body=None, error=error)
        return
    try:
        body = await routes.answer(line)
    except Exception as failure:
        if engine.failure:  # which is not the line's fault, so the next run must take it
            raise SetupError("the engine has failed; run the same command to go on") from None
        refusal = failure if isinstance(failure, Refusal) else Refusal.of(as_request_error(failure))
        told = refusal.error
        error = _error(line, told["code"] or told["type"], told["message"], told["param"])
        output.add(line, refusal.status, {"error": told}, error)
    else:
        output.add(line, 200, body, error=None)


def _unknown_url(line: Line) -> Fault | None:
    if line.url in URLS:
        return None
    problem = f"must be one of {', '.join(URLS)}, got {brief(line.url)}"
    return Fault("invalid_url", RequestError("url", problem))


def _error(line: Line, code: object, message: object, param: object) -> dict[str, object]:
    return {"code": code, "message": message, "param": param, "line": line.number}
