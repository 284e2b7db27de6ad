"""Penalties, biases and bans: the changes to a row's logits that depend on its history."""

from collections import Counter
from math import inf

from .generation import Generation


class Edits:
    """Sparse changes to flattened [rows, vocab] logits, in the order that transformers uses."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self.biases: dict[int, float] = {}  # added first
        self.factors: dict[int, float] = {}  # divide positive logits and multiply negative ones
        self.penalties: dict[int, float] = {}  # added last

    def add(self, row: int, generation: Generation, position: int) -> None:
        """Collect the edits for choosing the token after `position`."""
        plan, request, base = generation.plan, generation.plan.request, row * self._vocab_size
        self.biases |= {base + token: bias for token, bias in (request.logit_bias or {}).items()}
        counted = request.presence_penalty or request.frequency_penalty
        if plan.repetition_penalty != 1 or counted or plan.banned:
            history = (generation.tokens + generation.drafts)[: position + 1]
            if plan.repetition_penalty != 1:
                self.factors |= {base + token: plan.repetition_penalty for token in set(history)}
            for token, count in Counter(history[len(plan.prompt) :] if counted else ()).items():
                penalty = request.presence_penalty + count * request.frequency_penalty
                self.penalties[base + token] = -penalty
            for length, after in plan.banned.items():
                before = tuple(history[-length:]) if length else ()
                self.penalties |= {base + token: -inf for token in after.get(before, ())}
        if position + 1 - len(plan.prompt) < request.min_tokens:
            self.penalties |= {base + token: -inf for token in plan.eos_ids}
