"""Turns logits into tokens, on the device that holds them."""
