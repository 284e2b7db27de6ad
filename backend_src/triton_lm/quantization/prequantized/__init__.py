"""Reads AWQ, GPTQ, compressed-tensors and FP8 checkpoints, and keeps their weights quantized.

transformers' own support needs compiled packages for the first two, and on a CPU it converts the
other two to floats.
"""
