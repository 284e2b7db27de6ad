"""Reads quantized checkpoints, and keeps their weights quantized.

transformers' own support needs a compiled package or a kernel from the hub for most formats, and
on a CPU it converts others to floats.

`stored.py` finds the quantized layers in the files, `layouts.py` unpacks one to the `Codes` of
`codes.py`, and `reader.py` puts their matrices into the model.
"""
