"""Answers a file in OpenAI's batch format, on an engine of its own."""
