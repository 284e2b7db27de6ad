"""The ways to run a model's forward: packed, in three forms, and the fallback for all others."""
