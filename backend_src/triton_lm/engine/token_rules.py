"""What may come next, given a sequence's position and last tokens: bans, biases and forced tokens.

A position counts the tokens before the one in question, the decoder's prompt included.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

from ..api.request import Ids

Bias = tuple[int, float]  # a token, and what to add to its score


class Ngrams:
    """The n-grams of a prompt, indexed once, so that a step costs no more for a long one."""

    def __init__(self, size: int, prompt: Sequence[int]) -> None:
        self.size = size
        # By the hash of all but the last token, since the tuples would take `size` times the room.
        self._endings: dict[int, set[int]] = {}
        for end in range(size - 1, len(prompt)):
            self._endings.setdefault(self._key(prompt, end), set()).add(prompt[end])

    def _key(self, tokens: Sequence[int], end: int) -> int:
        return hash(tuple(tokens[end + 1 - self.size : end]))

    def endings_in_prompt(self, recent: list[int]) -> set[int]:
        """The tokens that, after these, would complete one of the prompt's n-grams."""
        if len(recent) < self.size - 1:
            return set()
        return self._endings.get(self._key(recent, len(recent)), set())

    def endings_in_recent(self, recent: list[int]) -> set[int]:
        """The tokens that, after these, would complete an n-gram that is among them."""
        length = self.size - 1
        if not length:
            return set(recent)
        start = recent[-length:]
        endings = set()
        end = length - 1
        with suppress(ValueError):  # from `index`, which skips ahead faster than a loop could
            while True:
                end = recent.index(recent[-1], end, -1) + 1
                if recent[end - length : end] == start:
                    endings.add(recent[end])
        return endings


@dataclass
class TokenRules:
    """The defaults rule nothing out. Most are transformers' logits processors of the same names."""

    logit_bias: dict[int, float] = field(default_factory=dict)
    # By the number of tokens before a bad word's last: those tokens, and what may not follow them.
    bad_words: dict[int, dict[Ids, list[int]]] = field(default_factory=dict)
    stop_ids: Ids = ()
    first_stop: int = 0  # the first position at which one of `stop_ids` may come

    # The rest do not hold while token healing has the model write the prompt's end again.
    no_repeat: Ngrams | None = None
    encoder_no_repeat: Ngrams | None = None
    sequence_bias: dict[Ids, float] = field(default_factory=dict)
    begin_suppress: Ids = ()
    begin: int = 0  # the position that `begin_suppress` is for
    eos_ids: Ids = ()
    min_length: int = 0  # the first position at which one of `eos_ids` may come
    forced_bos: Ids = ()  # at position 1
    forced_eos: Ids = ()  # at the last position
    renormalize: bool = False  # a beam's scores, after all bans and penalties

    @cached_property
    def lookback(self) -> int:
        """How many of the prompt's last tokens matter, with the output. 0 if no token does."""
        sizes = [ngrams.size for ngrams in (self.no_repeat, self.encoder_no_repeat) if ngrams]
        sizes += [len(ids) for ids in self.sequence_bias if len(ids) > 1]
        return max([0, *sizes, *self.bad_words])

    def biases(self, position: int, recent: list[int], is_healing: bool) -> list[Bias]:
        """`recent` has the tokens before `position`, from `lookback` before the prompt's end."""
        biases = list(self.logit_bias.items())
        banned = set(self.stop_ids if position < self.first_stop else ())
        for length, endings in self.bad_words.items():
            banned.update(endings.get(tuple(recent[-length:]) if length else (), ()))
        if not is_healing:
            banned |= self._banned_by_config(position, recent)
            for (*start, last), amount in self.sequence_bias.items():
                if not start or recent[-len(start) :] == start:
                    biases.append((last, amount))
        return biases + [(token, -inf) for token in banned]

    def _banned_by_config(self, position: int, recent: list[int]) -> set[int]:
        banned: set[int] = set()
        if self.no_repeat:
            banned |= self.no_repeat.endings_in_prompt(recent)
            banned |= self.no_repeat.endings_in_recent(recent)
        if self.encoder_no_repeat:
            banned |= self.encoder_no_repeat.endings_in_prompt(recent)
        if position == self.begin:
            banned.update(self.begin_suppress)
        if position < self.min_length:
            banned.update(self.eos_ids)
        return banned

    def forced(self, position: int, is_last: bool) -> Ids:
        """The only tokens that may come here, or none if there is a choice."""
        if is_last and self.forced_eos:
            return self.forced_eos
        return self.forced_bos if position == 1 else ()
