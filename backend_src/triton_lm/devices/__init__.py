"""The devices that a model runs on, and their memory."""
