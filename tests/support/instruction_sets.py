"""Runs the CPU kernels for any instruction set, under emulation where this CPU lacks it."""

import fcntl
import functools
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from triton_lm.kernels.cpu import library, matrix
from triton_lm.kernels.cpu.instruction_sets import INSTRUCTION_SETS, InstructionSet, usable

AVX2 = INSTRUCTION_SETS[-1]
_load_anew = library.load.__wrapped__  # taken now, since `running_on` replaces it


class Emulated(InstructionSet):
    @property
    def flags(self):
        header = str(Path(__file__).with_name("avx512.h"))
        extras = [name for name in ("vnni", "bf16") if f"avx512_{name}" in self.features]
        defines = [f"-DWITH_{name.upper()}" for name in extras]
        # Optimizing vectors that the CPU lacks would take gcc minutes.
        return [*AVX2.flags, "-Og", "-include", header, *defines]


@contextmanager
def _source_for(instruction_set):
    """Only the products have code for VNNI, and they take a fifth of the time to compile.

    So the sets between the widest and the narrowest get no other kernel, unless this CPU uses one.
    """
    if instruction_set in (INSTRUCTION_SETS[0], AVX2, *usable()[:1]):
        yield library._SOURCE
        return
    with TemporaryDirectory() as folder:
        for header in library._SOURCE.parent.glob("*.h"):
            shutil.copy(header, folder)
        others = r"(case (?!LINEAR)[A-Z_]+:) .* break;"
        source = Path(folder, library._SOURCE.name)
        source.write_text(re.sub(others, r"\1 abort();", library._SOURCE.read_text("utf-8")))
        yield source


@functools.cache
def library_for(instruction_set):
    chosen = instruction_set if instruction_set in usable() else Emulated(*instruction_set)
    with (
        open(__file__) as lock,
        _source_for(instruction_set) as source,
        patch.multiple(library, usable=lambda: [chosen], _SOURCE=source),
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)  # so that two processes do not compile the same library
        built = _load_anew()
    assert built, f"the kernels do not compile for {instruction_set.name}"
    return built


@contextmanager
def running_on(instruction_set):
    built = library_for(instruction_set)
    with patch.object(library, "load", lambda: built):
        yield


def use_torchs_products(monkeypatch):
    """Models then multiply in fp32, on their weights as they were loaded."""
    monkeypatch.setattr(matrix, "pack", lambda plain, dtype, products: plain)
