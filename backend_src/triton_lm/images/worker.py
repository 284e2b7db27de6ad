"""Decodes and processes images in a process of its own, whose standard input is a socket.

Processors need torch, which the model's stub does without. And a codec that crashes on a file
then ends only that file's request.
"""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..api.errors import RequestError, SetupError, unavailable
from ..logs import log
from ..processes import command_for, live_with_parent
from ..text.images import ImageMarkup
from .checks import File
from .processed import ProcessedImage
from .processor import open_processor

MAX_SECONDS = 60  # for one image
_LOAD_SECONDS = 600
_LOST = (OSError, EOFError, pickle.UnpicklingError)


class _Process:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        """The kernel ends it if the calling thread ends."""
        self._socket, theirs = socket.socketpair()
        command = [*command_for(__name__), str(folder), str(int(trust_remote_code))]
        # One thread leaves the other cores to the engine.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        with theirs:
            self.child = subprocess.Popen(command, stdin=theirs.fileno(), env=environment)
        self._stream = self._socket.makefile("rb")
        self._markup: ImageMarkup | None = None

    def markup(self) -> ImageMarkup:
        """Waits until it has loaded."""
        if not self._markup:
            self._socket.settimeout(_LOAD_SECONDS)
            self._markup = self._receive()
        return self._markup

    def process(self, file: File) -> ProcessedImage:
        self.markup()
        self._socket.settimeout(MAX_SECONDS)
        self._socket.sendall(pickle.dumps(file))
        image: ProcessedImage = self._receive()
        return image

    def end(self) -> None:
        self.child.kill()
        self.child.wait()
        self._stream.close()
        self._socket.close()

    def _receive(self) -> Any:
        """Pixels are read straight into their arrays, while other threads run."""
        message = pickle.load(self._stream)
        if isinstance(message, Exception):
            raise message
        return message


class ImageWorker:
    """One thread talks to the process, so a caller that is cancelled leaves no answer unread."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self._arguments = (folder, trust_remote_code)
        self._thread = ThreadPoolExecutor(1)
        self._process: _Process | None = None

    def start(self) -> None:
        self._thread.submit(self._running).result()

    async def markup(self) -> ImageMarkup:
        try:
            return await asyncio.wrap_future(self._thread.submit(lambda: self._running().markup()))
        except _LOST:
            raise SetupError("the image processor died as it loaded; see the log") from None

    async def process(self, file: File) -> ProcessedImage:
        return await asyncio.wrap_future(self._thread.submit(self._process_file, file))

    def close(self) -> None:
        if process := self._process:
            process.child.kill()  # which wakes the thread
        self._thread.shutdown(cancel_futures=True)
        self._end()

    def _running(self) -> _Process:
        if self._process and self._process.child.poll() is not None:
            self._end()
        self._process = self._process or _Process(*self._arguments)
        return self._process

    def _process_file(self, file: File) -> ProcessedImage:
        try:
            return self._running().process(file)
        except TimeoutError:
            problem = f"an image took longer than the limit of {MAX_SECONDS} seconds"
            failure = RequestError(file.field, problem)
        except SetupError as error:
            failure = unavailable(str(error))
        except _LOST:
            failure = unavailable("the image processor died on an image; was it out of memory?")
        log.error("%s", failure)
        self._end()  # the next image starts another
        raise failure

    def _end(self) -> None:
        if self._process:
            self._process.end()
            self._process = None


def main() -> None:
    live_with_parent("triton-lm-image")
    with suppress(ConnectionError, EOFError):
        _serve(socket.socket(fileno=0), Path(sys.argv[1]), bool(int(sys.argv[2])))


def _serve(connection: socket.socket, folder: Path, trust_remote_code: bool) -> None:
    stream = connection.makefile("rwb")

    def send(message: object) -> None:
        pickle.dump(message, stream, protocol=5)
        stream.flush()

    try:
        processor = open_processor(folder, None, trust_remote_code)
        if processor is None:
            raise SetupError("the checkpoint has no image processor")
    except SetupError as error:
        send(error)
        return
    send(processor.markup)
    while True:
        try:
            send(processor.process_file(*pickle.load(stream)))
        except RequestError as error:
            send(error)
