from dataclasses import replace

import pytest
from triton.runtime import interpreter

from tests.support.interpreter import ADDITIONS


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """Triton's interpreter patches the whole language anew for each call inside a kernel, which
    takes much of its time. The patches last until the launch ends, so once a module is enough.
    """
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    # It also computes each integer operation twice, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


@pytest.fixture(autouse=True)
def complete_interpreter(monkeypatch):
    for name, method in ADDITIONS.items():
        monkeypatch.setattr(interpreter.InterpreterBuilder, name, method)
