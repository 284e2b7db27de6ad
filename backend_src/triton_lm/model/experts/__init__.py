"""Mixtures of experts: as transformers stacks them, and split into our own linear layers."""
