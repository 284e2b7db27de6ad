"""Reads a checkpoint into a transformers model, on its devices and with its LoRAs."""
