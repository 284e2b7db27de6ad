"""The program of the engine's process. Its standard input is its socket to the model's stub.

One thread loads and steps. The main thread reads the socket, and one more watches for reasons to
end, so that neither depends on a step's return.
"""

import gc
import os
import pickle
import signal
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from queue import Empty, SimpleQueue
from typing import NoReturn

import psutil

from ..api.errors import RequestError, SetupError, as_request_error, describe_crash, unavailable
from ..frames import frame, read_frame
from ..logs import log, log_to
from ..processes import ENGINE_PROCESS, calm_the_collector, live_with_parent
from ..text.sandbox import STACK_BYTES
from .core import EngineCore
from .messages import HEARTBEAT_SECONDS, Abort, Load, Log, Report, Resizing
from .request import EngineOutput, EngineRequest
from .resizing import CacheResizer
from .text_tools import TextTools

_CLOSE_SECONDS = 5  # for the step that runs, and then for the cleanup
_COMPILING_THREADS = 4


def main() -> NoReturn:
    live_with_parent(ENGINE_PROCESS)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    threading.stack_size(STACK_BYTES)  # for llguidance
    # The imports make many objects that live for good. A collector that walked through them would
    # slow the load, and later pause a step for a fifth of a second.
    gc.disable()
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a child that kept it would hide our death
    _EngineProcess(connection).serve()


class _EngineProcess:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._inbox: SimpleQueue[EngineRequest | Abort | None] = SimpleQueue()
        self._preparing: dict[int, Future[None]] = {}  # by request id, until it starts or ends
        self._compiling = ThreadPoolExecutor(_COMPILING_THREADS)
        self._core: EngineCore | None = None
        log_to(lambda level, text: self._send(Log(level, text)))

    def serve(self) -> NoReturn:
        """On the main thread, until the stub closes its side."""
        stream = self._connection.makefile("rb")
        while data := read_frame(stream):
            match message := pickle.loads(data):
                case Load():
                    threading.Thread(target=self._watch, args=(message,), daemon=True).start()
                    threading.Thread(target=self._run, args=(message,), daemon=True).start()
                case TextTools():  # it comes before the first request that needs it
                    text_tools = message
                case EngineRequest(needs_tokenizer=True):
                    self._prepare(text_tools, message)
                case EngineRequest() | Abort():
                    self._inbox.put(message)
                case list():
                    for part in message:
                        self._inbox.put(part)
        if self._core:  # whose thread ends the process as soon as it can
            self._inbox.put(None)
            time.sleep(_CLOSE_SECONDS)
        os._exit(0)

    def _prepare(self, text_tools: TextTools, request: EngineRequest) -> None:
        """The request gets to the inbox when that is over, however it ends."""
        preparation = self._compiling.submit(text_tools.prepare, request)
        self._preparing[request.id] = preparation
        preparation.add_done_callback(lambda _: self._inbox.put(request))

    def _watch(self, load: Load) -> None:
        """A stub can outlive a Triton that has crashed, and a step can hang on a dead rank."""
        stub = psutil.Process(os.getppid())
        triton_pid = stub.ppid()
        while not load.in_triton or stub.ppid() == triton_pid:
            if failure := self._rank_failure():
                self._give_up(failure)
                return
            time.sleep(HEARTBEAT_SECONDS)
        os._exit(1)

    def _rank_failure(self) -> RequestError | None:
        problem = self._core and self._core.executor.failure()
        return unavailable(f"{problem}; restart or reload the model") if problem else None

    def _run(self, load: Load) -> NoReturn:
        with ExitStack() as resources:
            try:
                from .startup import open_core  # imports torch, which the stub must not

                gc.freeze()
                gc.enable()
                core = open_core(load.settings, load.model_dir, load.model_name)
                self._core = resources.enter_context(core)
                calm_the_collector()
                self._send(self._core.executor.info)
                self._loop(self._core)
            except SetupError as error:
                self._give_up(unavailable(str(error)))
            except ModuleNotFoundError as error:
                problem = f"{error}; install triton-lm in the Python that Triton uses"
                self._give_up(unavailable(problem))
            except BaseException as error:  # after a device error, no later step can be trusted
                log.error("the engine has failed: %s", describe_crash(error))
                problem = f"the engine has failed ({type(error).__name__}); reload the model"
                self._give_up(self._rank_failure() or RequestError("", problem, "INTERNAL"))
        os._exit(0)

    def _loop(self, core: EngineCore) -> None:
        resizer = CacheResizer(core, announce=lambda: self._send(Resizing()))
        while True:
            refused = {}
            for message in self._take_messages(wait=not core.busy):
                match message:
                    case None:
                        return
                    case Abort():
                        if preparation := self._preparing.pop(message.request_id, None):
                            preparation.cancel()
                        core.abort(message.request_id, message.output_index)
                    case EngineRequest():
                        try:
                            self._start(core, message)
                        except BaseException as error:  # a panic in Rust is no Exception
                            refused[message.id] = as_request_error(error)
            resizer.poll()
            output = core.step()
            output.errors |= refused
            self._report(core, output)

    def _start(self, core: EngineCore, request: EngineRequest) -> None:
        if not request.needs_tokenizer:
            core.add(request)
        elif preparation := self._preparing.pop(request.id, None):  # unless it was aborted
            preparation.result()  # raises what the preparation has raised
            core.add(request)

    def _take_messages(self, wait: bool) -> list[EngineRequest | Abort | None]:
        messages = []
        try:
            messages.append(self._inbox.get(wait, HEARTBEAT_SECONDS))
            while True:
                messages.append(self._inbox.get_nowait())
        except Empty:
            return messages

    def _report(self, core: EngineCore, output: EngineOutput) -> None:
        scheduler = core.scheduler
        blocks = scheduler.cache.blocks
        stats = {
            "requests_running": len(scheduler.running),
            "requests_waiting": len(scheduler.waiting) + len(core.images) + len(core.loras),
            "kv_cache_usage": blocks.in_use / blocks.size,
            "kv_cache_blocks": blocks.size,
            "context": core.context,
            "prefix_hit_tokens": scheduler.reused_tokens,
            "preemptions": scheduler.preemptions,
            "draft_tokens": core.speculation.proposed,
            "accepted_draft_tokens": core.speculation.accepted,
        }
        self._send(Report(output, time.monotonic(), core.context, stats, core.lora_use()))

    def _give_up(self, failure: RequestError) -> None:
        """After a CUDA error, only the end of the process frees its memory for a reload."""
        self._send(failure)
        self._inbox.put(None)
        signal.alarm(_CLOSE_SECONDS)  # which ends it even if a step or the cleanup hangs

    def _send(self, message: object) -> None:
        """It waits if the stub is far behind, which bounds what the stub has to buffer."""
        data = frame(pickle.dumps(message))
        with self._sending:
            try:
                self._connection.sendall(data)
            except ConnectionError:
                os._exit(1)
