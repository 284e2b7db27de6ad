"""Spares an engine's process the five seconds in which it would import torch and transformers.

Inside `forking()`, such a process hands its command line, environment and standard streams to a
fork server that has made those imports, and waits for the fork to end. The fork still imports
triton_lm from the stamp. Tests that signal or measure an engine's process must go without this.

Those engines, and all stubs, can still start sooner inside `caching_imports()`.
"""

import atexit
import functools
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

_FOLDER = Path(__file__).parent


@contextmanager
def caching_imports():
    """For the processes that start inside, and for all that they start later."""
    path = filter(None, [str(_FOLDER / "site"), os.environ.get("PYTHONPATH")])
    variables = {"IMPORT_CACHE": import_cache(), "PYTHONPATH": os.pathsep.join(path)}
    with mock.patch.dict(os.environ, variables):
        yield


@contextmanager
def forking():
    """As `caching_imports`, and engines are forks too."""
    read_at_import = [item for item in sorted(os.environ.items()) if item[0].startswith("HF_")]
    with caching_imports(), mock.patch.dict(os.environ, FORK_SERVER=_fork_server(*read_at_import)):
        yield


def _private_folder():
    folder = TemporaryDirectory()  # which only this user can enter
    atexit.register(folder.cleanup)
    return folder.name


def import_cache():
    """One for a process and all that it starts, such as pytest's workers."""
    if "IMPORT_CACHE" not in os.environ:
        os.environ["IMPORT_CACHE"] = _private_folder()
    return os.environ["IMPORT_CACHE"]


@functools.cache
def _fork_server(*variables):
    """Its socket's path. There is one server for each set of variables."""
    folder = _private_folder()
    path = f"{folder}/socket"
    environment = os.environ | {"HF_MODULES_CACHE": folder}  # for a checkpoint's own code
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-P", _FOLDER / "server.py", str(listener.fileno())]
        server = subprocess.Popen(
            command, stdin=subprocess.PIPE, env=environment, pass_fds=[listener.fileno()]
        )
    atexit.register(server.communicate)
    return path
