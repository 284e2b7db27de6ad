"""Follows one sequence's generated tokens: their text, and when to finish."""

import codecs
import copy

from ..api.output import Output, Token
from .planner import Plan
from .stops import StopMatcher
from .vocabulary import Vocabulary


def split_utf8(data: bytes) -> tuple[str, bytes]:
    """The whole characters in `data`, and the bytes of an unfinished last one."""
    text, used = codecs.utf_8_decode(data, "replace", False)
    return text, data[used:]


class Completion:
    def __init__(self, plan: Plan, vocabulary: Vocabulary) -> None:
        self._plan, self._vocabulary = plan, vocabulary
        self._stops = StopMatcher(plan.stop_words)
        self._opening = vocabulary.special_ids.issuperset(plan.prompt)  # no text comes before
        # A prompt of ids can end inside a character, which the next token completes.
        self._partial = split_utf8(vocabulary.join(plan.prompt[-4:]))[1]
        self._recent: tuple[int, ...] = ()  # as many ids as the longest stop sequence
        self._num_recent = max(map(len, plan.request.stop_sequences), default=0)
        # Tokens after a whole stop, while an earlier stop may still complete and claim them.
        self._undecided: tuple[Token, ...] = ()
        # If the first of them runs past that stop, its part up to there. See `_cut_at_stop`.
        self._cut: tuple[Token, ...] = ()
        self._output = plan.blank()
        self._output.text = plan.echo
        self.count = 0
        self.finished = False
        if plan.score_prompt:
            self.score(Token(plan.prompt[0]))

    def score(self, token: Token) -> None:
        """Record a prompt token's probability."""
        self._output.prompt.append(token)
        if self._plan.request.describe_tokens:
            self._describe(token)

    def push(self, token: Token) -> None:
        """Record a generated token."""
        plan, stops = self._plan, self._stops
        self.count += 1
        # Nearly every token only adds its text, and this runs for each sequence in each step.
        text = self._vocabulary.texts.get(token.id)
        if (
            text is not None
            and not (self._opening or self._partial or self._num_recent)
            and token.id not in plan.eos_ids
            and self.count < plan.max_tokens
            and stops.skip(text)
        ):
            self._output.text += text
            self._record(token)
            return
        active = self.count >= plan.request.min_tokens
        ended = token.id in plan.eos_ids
        match = stops.match
        if not ended:
            self._output.text += stops.push(self._decode(token.id), active)
        self._undecided += (token,)
        if match is None or stops.match != match:
            self._cut = self._cut_at_stop(token)
            decided = len(self._undecided) - bool(self._cut)
            for each in self._undecided[:decided]:
                self._record(each)
            self._undecided = self._undecided[decided:]
        if ended or stops.stopped or (self._ends_with_stop_sequence(token.id) and active):
            self.finish("stop")
        elif self.count == plan.max_tokens:
            self.finish("length" if stops.match is None else "stop")

    def finish(self, reason: str) -> None:
        for token in self._cut:
            self._record(token)
        # An unfinished character is dropped: a replacement for it would not be the model's.
        self._output.text += self._stops.flush()
        self._output.finish_reason = reason
        self.finished = True

    def take(self) -> Output:
        """What is new since the last call."""
        output, self._output = self._output, self._output.blank()
        return output

    def fork(self) -> "Completion":
        twin = copy.copy(self)
        twin._stops = copy.copy(self._stops)
        twin._output = self._output.blank()
        twin._output.extend(self._output)
        return twin

    def _record(self, token: Token) -> None:
        self._output.tokens.append(token)
        self._output.cum_log_prob += token.log_prob
        if self._plan.request.describe_tokens:
            self._describe(token)

    def _cut_at_stop(self, token: Token) -> tuple[Token, ...]:
        """If the token completes a stop and goes on, tokens that spell it up to the stop's end.

        A client that sends its stops as ids reads the answer as ids, and can remove a stop only
        from the very end of their text. The first token carries the original's probability.
        """
        if self._stops.match is None or not self._plan.request.stop_sequences:
            return ()
        if not (excess := len(self._stops.overshoot.encode() + self._partial)):
            return ()
        ids = self._vocabulary.spell(self._vocabulary.piece(token.id)[:-excess])
        return (token._replace(id=ids[0]), *map(Token, ids[1:])) if ids else ()

    def _decode(self, token: int) -> str:
        vocabulary = self._vocabulary
        if token in vocabulary.special_ids:
            return ""
        piece = vocabulary.opening_piece(token) if self._opening else vocabulary.piece(token)
        self._opening = False
        text, self._partial = split_utf8(self._partial + piece)
        return text

    def _ends_with_stop_sequence(self, token: int) -> bool:
        if not self._num_recent:
            return False
        self._recent = (*self._recent, token)[-self._num_recent :]
        return any(self._recent[-len(ids) :] == ids for ids in self._plan.request.stop_sequences)

    def _describe(self, token: Token) -> None:
        for each in (token.id, *(other for other, _ in token.top)):
            self._output.pieces[each] = self._vocabulary.piece(each)
