"""Speculative decoding: guess a sequence's next tokens, so that one step can check several."""
