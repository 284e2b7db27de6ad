"""Runs a tiny random model of every architecture in transformers beside the stock model."""
