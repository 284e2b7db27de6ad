"""Tensor parallelism: several processes, the ranks, each run their part of every layer.

Rank 0 holds the engine and the sampler. The others, its followers, only repeat its forwards.
"""
