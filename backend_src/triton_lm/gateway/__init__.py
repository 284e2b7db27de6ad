"""An OpenAI-compatible endpoint in front of Triton. Not copied into stamps."""
