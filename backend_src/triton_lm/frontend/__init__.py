"""Turns requests into the engine's token ids, and its token ids into text. No torch."""
