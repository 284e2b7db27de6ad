"""Runs models whose attention is chosen by an indexer, such as DeepSeek V3.2 and V4, on blocks.

The model's own modules compute every query, key and weight on the packed row. We stand in only
where they would touch the past: for transformers' cache, and for the few functions of the modeling
file that group tokens and take the top k.
"""
