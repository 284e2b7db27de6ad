"""Python imports this as it starts. An engine, a rank or build.py goes on in the fork server."""

import gc
import os
import sys

from import_cache import keep_results_in

SLOW_TO_START = ("triton_lm.engine.process", "triton_lm.executor.parallel.follower", "/build.py")


def hand_over(program):
    import pickle
    import socket

    task = {
        "program": program,
        "argv": sys.argv,
        "path": sys.path,
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "parent": os.getppid(),
    }
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["FORK_SERVER"])
    socket.send_fds(connection, [b"\0"], [0, 1, 2])
    connection.sendall(pickle.dumps(task))
    status = connection.recv(1)  # nothing, if the program has called os._exit
    os._exit(status[0] if status else 1)


if "FORK_SERVER" in os.environ and sys.orig_argv:  # Triton's stub has no arguments
    program = sys.orig_argv[-len(sys.argv)]  # a script's path, or the text after -c
    if any(name in program for name in SLOW_TO_START):
        hand_over(program)
gc.set_threshold(50_000)  # as a stub does once it has loaded; imports leave little garbage
keep_results_in(os.environ["IMPORT_CACHE"])
