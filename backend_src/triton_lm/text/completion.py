"""Follows one sequence's generated tokens: their text, and when to finish."""

import copy
from collections.abc import Iterable

from ..api.output import Output, Token, ToolCall
from .plan import Plan
from .replies.calls import Unreadable
from .replies.parser import Part, Reasoning, ReplyParser
from .stops import WITHOUT_STAND_INS, LineStops, StopMatcher
from .vocabulary import Vocabulary, split_utf8


def _stop_matcher(plan: Plan) -> StopMatcher:
    request = plan.request
    if request.min_indent or request.line_stop_seconds:
        return LineStops(plan.stop_words, request.min_indent, request.line_stop_seconds)
    return StopMatcher(plan.stop_words)


class Completion:
    def __init__(self, plan: Plan, vocabulary: Vocabulary) -> None:
        self._plan, self._vocabulary = plan, vocabulary
        self._stops = _stop_matcher(plan)
        self._reply = plan.reply and ReplyParser(plan.reply)
        self._has_calls = False
        self._opening = vocabulary.special_ids.issuperset(plan.prompt)  # no text comes before
        # A prompt of ids can end inside a character, which the next token completes.
        self._partial = split_utf8(vocabulary.join(plan.prompt[-4:]))[1]
        # The bytes that token healing has the model write again, and that are not shown.
        self._repeated = sum(len(vocabulary.piece(token)) for token in plan.healed)
        if self._repeated:
            self._opening, self._partial = False, b""
        self._recent: tuple[int, ...] = ()  # as many ids as the longest stop sequence
        self._num_recent = max(map(len, plan.request.stop_sequences), default=0)
        # Tokens after a whole stop, while an earlier stop may still complete and claim them.
        self._undecided: tuple[Token, ...] = ()
        # If the first of them runs past that stop, its part up to there. See `_cut_at_stop`.
        self._cut: tuple[Token, ...] = ()
        self._output = plan.blank()
        self._output.text, self._output.truncated = plan.echo, plan.truncated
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
            and not (self._opening or self._partial or self._num_recent or self._repeated)
            and token.id not in plan.eos_ids
            and self.count < plan.max_tokens
            and not self._reply
            and stops.skip(text)
        ):
            self._output.text += text
            self._record(token)
            return
        ended = token.id in plan.eos_ids
        is_forced = plan.forced(len(plan.prompt) + self.count - 1)  # such an EOS cuts a text short
        match = stops.match
        text = plan.stand_ins.get(token.id, "") if ended else self._decode(token.id)
        if self._reply:
            self._output.num_reasoning_tokens += self._reply.in_reasoning
        if ended:
            self._finish_reply(by_model=True)
        self._write(self._reply.push(text) if self._reply else [text])
        self._undecided += (token,)
        if match is None or stops.match != match:
            self._cut = self._cut_at_stop(token)
            decided = len(self._undecided) - bool(self._cut)
            for each in self._undecided[:decided]:
                self._record(each)
            self._undecided = self._undecided[decided:]
        chose_to_end = ended and not (is_forced and self.count == plan.max_tokens)
        has_stopped = stops.stopped or (
            self._ends_with_stop_sequence(token.id) and self._may_stop()
        )
        if chose_to_end or has_stopped:
            self.finish("stop")
        elif self.count == plan.max_tokens:
            self.finish("length")

    def finish(self, reason: str) -> None:
        for token in self._cut:
            self._record(token)
        self._finish_reply(by_model=reason == "stop")
        # An unfinished character is dropped: a replacement for it would not be the model's.
        self._output.text += self._printable(self._stops.flush())
        if reason == "length" and self._stops.match is not None:
            reason = "stop"
        if reason == "stop" and self._has_calls:
            reason = "tool_calls"
        self._output.finish_reason = reason
        self.finished = True

    def take(self) -> Output:
        """What is new since the last call."""
        output, self._output = self._output, self._output.blank()
        return output

    def fork(self) -> "Completion":
        twin = copy.copy(self)
        twin._stops = copy.copy(self._stops)
        twin._reply = self._reply and self._reply.fork()
        twin._output = self._output.blank()
        twin._output.extend(self._output)
        return twin

    def _may_stop(self) -> bool:
        return self.count >= self._plan.request.min_tokens

    def _write(self, parts: Iterable[Part]) -> None:
        """Stops apply to the answer alone, so that none cuts the reasoning or a call."""
        output, stops = self._output, self._stops
        for part in parts:
            if stops.stopped:
                return
            if isinstance(part, Reasoning):
                output.reasoning += self._printable(part.text)
            elif isinstance(part, ToolCall):
                if stops.match is None:
                    output.tool_calls += (part,)
                    self._has_calls = True
            elif isinstance(part, Unreadable):
                output.text += self._printable(stops.push(part.text, active=False))
            elif stops.skip(part):
                output.text += self._printable(part)
            else:
                output.text += self._printable(stops.push(part, self._may_stop()))

    def _finish_reply(self, by_model: bool) -> None:
        if self._reply:
            self._write(self._reply.finish(by_model))
            self._reply = None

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
            return self._plan.shown.get(token) or self._plan.stand_ins.get(token, "")
        piece = vocabulary.opening_piece(token) if self._opening else vocabulary.piece(token)
        piece, self._repeated = piece[self._repeated :], max(0, self._repeated - len(piece))
        self._opening = False
        text, self._partial = split_utf8(self._partial + piece)
        return text

    def _printable(self, text: str) -> str:
        return text.translate(WITHOUT_STAND_INS) if self._plan.stand_ins else text

    def _ends_with_stop_sequence(self, token: int) -> bool:
        if not self._num_recent:
            return False
        self._recent = (*self._recent, token)[-self._num_recent :]
        return any(self._recent[-len(ids) :] == ids for ids in self._plan.request.stop_sequences)

    def _describe(self, token: Token) -> None:
        for each in (token.id, *(other for other, _ in token.top)):
            self._output.pieces[each] = self._vocabulary.piece(each)
