"""Runs a draft head (see loading/heads/) on the served model's hidden states and cache."""
