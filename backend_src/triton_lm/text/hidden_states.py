"""Releases a sequence's hidden states in step with its tokens, so that a stop cuts both."""

from ..api.output import Output
from ..api.vectors import FLOAT_BYTES


class HeldStates:
    def __init__(self, hidden_size: int) -> None:
        self._hidden_size = hidden_size
        self._held = bytearray()
        self._num_tokens = 0  # that have been generated and released
        self._num_released = 0  # states

    def add(self, states: bytes) -> None:
        self._held += states

    def release_to(self, output: Output) -> None:
        """The model has not read the newest token, which so has no state."""
        self._num_tokens += len(output.tokens)
        num_due = output.num_input_tokens + max(0, self._num_tokens - 1)
        size = (num_due - self._num_released) * self._hidden_size * FLOAT_BYTES
        output.hidden_size = self._hidden_size
        output.hidden_states = bytes(memoryview(self._held)[:size])
        del self._held[:size]
        self._num_released = num_due
