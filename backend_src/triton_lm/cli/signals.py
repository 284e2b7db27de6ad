"""Lets a command clean up when it is told to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind the stack, as Ctrl-C does. Only the main thread gets them."""
    with ExitStack() as restore:
        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            nohup = each == signal.SIGHUP and signal.getsignal(each) == signal.SIG_IGN
            if not nohup and threading.current_thread() is threading.main_thread():
                previous = signal.signal(each, signal.default_int_handler)
                restore.callback(signal.signal, each, previous)
        yield
