"""The report: rows that are written as they come, and the verdict that they add up to."""

import math
import sys
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO

PASSED, FAILED, NOT_RUN = "ok", "FAILED", "not run"
_NAME_WIDTH = 52

Cells = dict[str, float | str]
# Each column's format, as in "7.1f". A column of text has only a width.
Columns = Mapping[str, str]


@dataclass
class Row:
    name: str
    cells: Cells = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # any of them fails the run
    missing: str = ""  # why the row proves nothing, such as absent hardware


class Report:
    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._start = time.monotonic()
        self._columns: Columns = {}
        self._counts = Counter[str]()

    def write(self, text: str) -> None:
        for stream in (self._file, sys.stdout):
            print(text, file=stream, flush=True)

    def begin(self, title: str, columns: Columns) -> None:
        self._columns = columns
        self.write(f"\n{title} (from {self._seconds()} s)")
        if columns:
            self._write_line("", "", {name: name for name in columns}, "")

    def add(self, row: Row) -> None:
        problems = row.problems + [
            f"{column} is {value}"
            for column, value in row.cells.items()
            if not isinstance(value, str) and not math.isfinite(value)
        ]
        outcome = FAILED if problems else NOT_RUN if row.missing else PASSED
        self._counts[outcome] += 1
        self._write_line(outcome, row.name, row.cells, "; ".join(problems) or row.missing)

    def finish(self) -> int:
        """Writes the totals, and returns the exit status. A run that passed nothing has failed."""
        counts = self._counts
        totals = f"{counts[PASSED]} passed, {counts[FAILED]} failed, {counts[NOT_RUN]} not run"
        self.write(f"\n{totals}, in {self._seconds()} s")
        return 1 if counts[FAILED] or not counts[PASSED] else 0

    def _seconds(self) -> int:
        return round(time.monotonic() - self._start)

    def _write_line(self, outcome: str, name: str, cells: Cells, note: str) -> None:
        parts = [outcome.ljust(len(NOT_RUN)), name.ljust(_NAME_WIDTH)]
        for column, form in self._columns.items() if cells else ():
            value = cells.get(column, "")
            width = int(form.partition(".")[0])
            text = value if isinstance(value, str) else format(value, form)
            parts.append(text.rjust(width) if "." in form else text.ljust(width))
        self.write("  ".join([*parts, note]).rstrip())
