"""Generating with a *graph*: an ensemble, or any other model that has the native tensors."""
