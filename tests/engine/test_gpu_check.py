"""The report of `make gpu-check`, with tiny shapes so that it runs anywhere."""

import os
import re
import time

import pytest

from benchmarks.gpu import checkpoints, systems
from benchmarks.gpu import report as gpu
from benchmarks.isolation import Subprocess


def test_a_failed_test_costs_no_figure(capsys, monkeypatch):
    monkeypatch.setattr(gpu, "TESTS", ["--noconftest", "--no-such-option"])
    monkeypatch.setitem(systems.PEERS, "transformers batching", (None, ("fp16",)))
    assert gpu.main(["--tiny", "--seconds", "3000"]) == 1
    report = capsys.readouterr().out
    assert "--no-such-option" in report
    rows = [re.split(" {2,}", line) for line in report.splitlines() if "-tiny" in line]
    ours = [row for row in rows if row[2] == gpu.OURS]
    assert {(row[0], row[1]) for row in ours} == {
        (shape, precision) for shape in checkpoints.TINY for precision in checkpoints.DTYPES
    }
    for row in ours:  # every column but the problem
        assert re.fullmatch(
            r"(([\d.]+|nan)%? ){10}packed, \d kernels, graphs to \d+", " ".join(row[3:])
        ), row
    measured = [row[2] for row in rows if not row[3].startswith("failed")]
    assert measured.count("transformers generate") == 6
    assert "transformers batching" in measured


def test_the_measuring_process_survives_a_crash_and_a_hang():
    process = Subprocess()
    try:
        with pytest.raises(RuntimeError, match="over 1 s"):
            process.call(1, time.sleep, 300)
        with pytest.raises(RuntimeError, match="its process crashed"):
            process.call(300, os._exit, 1)
        assert process.call(300, abs, -2) == 2
    finally:
        process.stop()
