"""Changes what a model that loads from now on takes its kind of device to be."""

from dataclasses import replace

from triton_lm.devices.platform import PLATFORMS


def change_platform(monkeypatch, device, **fields):
    monkeypatch.setitem(PLATFORMS, device, replace(PLATFORMS[device], **fields))


def add_kernels(monkeypatch, device, **entries):
    real = PLATFORMS[device].kernels
    change_platform(monkeypatch, device, kernels=lambda *args: real(*args) | entries)
