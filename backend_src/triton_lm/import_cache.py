"""Keeps two results that the imports of every stub and engine would work out anew.

One is this package's bytecode, since nothing may be written into a stamp. The other is the table of
transformers' classes, for which it reads the source of all its models, twice.
It also spares them scipy, which transformers imports only to train object detectors.
"""

import _imp
import marshal
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import MAGIC_NUMBER
from types import ModuleType
from typing import Any

from . import start_cache


def install() -> None:
    """For the imports that follow."""
    if start_cache.is_on():
        sys.meta_path.insert(0, _Finder())


def _kept(key: bytes, compute: Callable[[], Any]) -> Any:
    entry = start_cache.Entry("imports", MAGIC_NUMBER + key)
    if stored := entry.read():
        return marshal.loads(stored)
    value = compute()
    try:
        entry.write(marshal.dumps(value))
    except ValueError:  # a later transformers may put objects into its table
        return value
    return value


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        loader = _BytecodeLoader if name.startswith(f"{__package__}.") else _LOADERS.get(name)
        if loader is None:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = loader(name, spec.origin)
        return spec


class _BytecodeLoader(SourceFileLoader):
    def source_to_code(self, data: Any, path: Any, **options: Any) -> Any:  # type: ignore[override]
        compile_source = super().source_to_code
        key = bytes([sys.flags.optimize]) + data
        code = _kept(key, lambda: compile_source(data, path, **options))
        # It may have come from another stamp. Python does the same for its own cache.
        _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]
        return code


class _TableLoader(SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        define = getattr(module, "define_import_structure", None)
        if define is None:
            return
        models = os.path.join(os.path.dirname(os.path.dirname(self.path)), "models")
        sources = _describe(os.path.dirname(self.path)) + _describe(models)

        def define_once(path: Any, *args: Any, **options: Any) -> Any:
            if str(path) not in (models, os.path.join(models, "__init__.py")):  # a single model's
                return define(path, *args, **options)
            key = ascii([str(path), args, options, sources]).encode()
            return _kept(key, lambda: define(path, *args, **options))

        module.define_import_structure = define_once


class _LossLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        utils: Any = sys.modules["transformers.utils"]
        is_available = utils.is_scipy_available
        utils.is_scipy_available = lambda: False
        try:
            super().exec_module(module)
        finally:
            utils.is_scipy_available = is_available


_LOADERS: dict[str, type[SourceFileLoader]] = {
    "transformers.utils.import_utils": _TableLoader,
    "transformers.loss.loss_utils": _LossLoader,
}


def _describe(folder: str) -> list[tuple[str, int, int]]:
    """The name, size and time of each source file, which is what Python's own cache goes by."""
    files = []
    for entry in os.scandir(folder):
        if entry.name.endswith(".py"):
            status = entry.stat()
            files.append((entry.name, status.st_size, status.st_mtime_ns))
        elif entry.is_dir() and entry.name != "__pycache__":
            files += _describe(entry.path)
    return files
