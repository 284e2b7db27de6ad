"""How weights get into a precision.

`precision.py` names the format of each precision, `formats.py` rounds one matrix to a format, and
`quantizer.py` does that to a whole model. `prequantized/` reads codes that a checkpoint stores.
"""
