"""The decoding loop. Synchronous, with no threads and no Triton."""
