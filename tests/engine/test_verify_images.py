"""`verify` on a model that takes images."""

import math
from dataclasses import replace

from PIL import ImageOps

from tests.support.server import build
from tests.support.vision import save_vision
from triton_lm.cli import comparison
from triton_lm.cli.comparison import Report
from triton_lm.cli.main import main
from triton_lm.cli.verify import measure
from triton_lm.images import processor
from triton_lm.images.files import read_image


def test_verify_fails_if_the_model_sees_another_picture(tmp_path, monkeypatch, capsys):
    checkpoint = save_vision(tmp_path / "qwen", "qwen3_vl")
    build(tmp_path, checkpoint, "--name", "m", "--eager")
    image = measure(tmp_path / "m").image
    assert image.max_error < 1e-3
    assert image.agreement == 1

    # Random weights predict text worse than chance, which would end it before the image.
    monkeypatch.setattr(comparison, "Report", lambda *it: replace(Report(*it), vocab_size=math.inf))
    monkeypatch.setattr(processor, "read_image", lambda *it: ImageOps.mirror(read_image(*it)))
    assert main(["verify", str(tmp_path / "m")]) == 1
    assert "with an image, the output diverges" in capsys.readouterr().err
