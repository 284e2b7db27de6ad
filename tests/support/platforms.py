"""Changes what a model that loads from now on takes its kind of device to be."""

from dataclasses import replace

from triton_lm.devices.platform import PLATFORMS
from triton_lm.kernels.cpu import library
from triton_lm.quantization.precision import choose_precision


def change_platform(monkeypatch, device, **fields):
    monkeypatch.setitem(PLATFORMS, device, replace(PLATFORMS[device], **fields))


def add_kernels(monkeypatch, device, **entries):
    real = PLATFORMS[device].kernels
    change_platform(monkeypatch, device, kernels=lambda *args: real(*args) | entries)


def load_as_on_a_gpu(monkeypatch):
    """With true 16-bit arithmetic, and no CPU kernel."""
    monkeypatch.setattr(library, "load", lambda: None)
    change_platform(monkeypatch, "cpu", kernels=lambda *_: {}, splits_experts=False)
    monkeypatch.setattr(
        "triton_lm.loading.loader.choose_precision",
        lambda asked, config, *_: choose_precision(asked, config, cuda=True, cuda_bf16=True),
    )
