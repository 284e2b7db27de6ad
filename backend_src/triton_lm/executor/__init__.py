"""Turns a StepInput into a StepOutput: the model's forward, and then the sampler."""
