"""The two ways to run a model's forward: packed, and the fallback for every other model."""
