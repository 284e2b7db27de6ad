"""Finds a checkpoint's files, and reads all of them but the weights. No torch."""
