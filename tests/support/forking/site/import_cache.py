"""Keeps two results that every stub and engine would work out anew.

One is the bytecode of a stamp's runtime, since a stamp holds none. The other is transformers' table
of its own classes, for which it reads all of its source files.
"""

import _imp
import marshal
import os
from importlib.machinery import SourceFileLoader
from importlib.util import source_hash

_compile = SourceFileLoader.source_to_code
_execute = SourceFileLoader.exec_module


def keep_results_in(folder):
    def remembered(key, compute):
        path = f"{folder}/{source_hash(key).hex()}"
        if not os.path.exists(path):
            draft = f"{path}.{os.urandom(8).hex()}"  # so that no process reads half a file
            with open(draft, "wb") as file:
                file.write(marshal.dumps(compute()))
            os.replace(draft, path)
        with open(path, "rb") as file:
            return marshal.loads(file.read())

    def source_to_code(loader, source, path, **options):
        if options or "/triton_lm/" not in str(path):
            return _compile(loader, source, path, **options)
        code = remembered(source, lambda: _compile(loader, source, path))
        _imp._fix_co_filename(code, path)  # it may have come from another stamp
        return code

    def exec_module(loader, module):
        _execute(loader, module)
        if module.__name__ == "transformers.utils.import_utils":
            define = module.define_import_structure
            module.define_import_structure = lambda *args, **options: remembered(
                repr([args, options]).encode(), lambda: define(*args, **options)
            )

    SourceFileLoader.source_to_code = source_to_code
    SourceFileLoader.exec_module = exec_module
