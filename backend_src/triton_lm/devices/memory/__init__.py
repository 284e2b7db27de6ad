"""How the models on one GPU share its memory, whichever processes they run in.

A model's cache takes the memory that is left. When another model needs some, the cache shrinks,
and it grows again when that model has gone.
"""
