"""Finds a checkpoint, then loads, places, quantizes and fuses it."""
