"""The code that talks to Triton's Python backend."""
