"""Runs a model that embeds, reranks or classifies: one vector for each prompt, and no cache."""
