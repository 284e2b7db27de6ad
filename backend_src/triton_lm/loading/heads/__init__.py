"""Draft heads, which guess the next token but one from a model's hidden states and the next token.

A head is loaded as one of transformers' own models with a single layer, whose embedding is replaced
by a `HeadInput`. So it gets its formats, fusions and kernels, and their checks, as any model does.
"""
