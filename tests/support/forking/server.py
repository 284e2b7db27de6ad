"""The fork server's program. It ends when its standard input closes."""

import gc
import importlib
import inspect
import os
import pickle
import runpy
import select
import signal
import socket
import sys
import threading

PRELOADED = (
    "torch._dynamo",
    "transformers.generation.utils",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)


def preload():
    for name in PRELOADED:
        importlib.import_module(name)
    # Each of these builds a table at its first call, which every load makes.
    sys.modules["transformers.conversion_mapping"].get_checkpoint_conversion_mapping("llama")
    inspect.getmodule(inspect.currentframe())


def serve(listener):
    """Returns only in a fork, with its connection to the process that it works for."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so the kernel reaps the forks
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def run_for(connection):
    """Runs the other process's program in its place, and sends it the exit status."""
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    task = pickle.load(connection.makefile("rb"))
    os.chdir(task["folder"])
    os.environ.clear()
    os.environ.update(task["environment"])
    os.getppid = lambda: task["parent"]
    sys.argv = task["argv"]
    sys.path[:] = ["", *task["path"]]
    sys.dont_write_bytecode = True
    threading.Thread(target=end_with, args=(connection,), daemon=True).start()
    gc.enable()
    status = 0
    try:
        if sys.argv[0] == "-c":
            exec(task["program"], {})
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        status = ending.code or 0
    sys.stdout.flush()
    connection.send(bytes([status]))
    os._exit(status)


def end_with(connection):
    connection.recv(1)
    os._exit(1)


if __name__ == "__main__":
    gc.disable()
    preload()
    gc.freeze()
    run_for(serve(socket.socket(fileno=int(sys.argv[1]))))
