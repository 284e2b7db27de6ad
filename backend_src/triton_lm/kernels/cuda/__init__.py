"""Kernels for NVIDIA GPUs, in the Triton language."""
