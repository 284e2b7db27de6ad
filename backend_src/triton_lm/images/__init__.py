"""From an image's file to what a model's vision tower takes."""
