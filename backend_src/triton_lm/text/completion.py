"""Follows one sequence's generated tokens: their text, and the stops in it."""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..api.output import Output, Token, ToolCall
from ..api.request import Ids
from .hidden_states import HeldStates
from .replies.calls import Unreadable
from .replies.parser import Part, Reasoning, ReplyParser, ReplyShape
from .replies.streamed_calls import CallPiece
from .stops import WITHOUT_STAND_INS, LineStops, StopMatcher
from .vocabulary import Vocabulary, split_utf8

_MOST_UNREAD = 32  # tokens


@dataclass
class TextOptions:
    """How one request's tokens become text."""

    prompt: list[int]  # the decoder's
    num_input_tokens: int
    healed: list[int]  # taken off the prompt's end, for the model to write again
    truncated: bool
    echo: str
    describes_tokens: bool
    end_id: int
    eos_ids: frozenset[int]  # they are not printed
    min_tokens: int  # before which no stop counts
    stop_words: tuple[str, ...]
    stop_sequences: tuple[Ids, ...]
    min_indent: int
    line_stop_seconds: float
    shown: Mapping[int, str]  # the special tokens that add their names to the text
    stand_ins: Mapping[int, str]  # for the other special tokens that are part of a stop word
    reply: ReplyShape | None  # None unless the text has reasoning or tool calls to set apart
    streams_calls: bool = False  # whether the outputs have `call_parts`
    hidden_size: int = 0  # if they have `hidden_states`

    @property
    def stops_at_lines(self) -> bool:
        return bool(self.min_indent or self.line_stop_seconds)

    @property
    def has_stops(self) -> bool:
        return bool(self.stop_words or self.stop_sequences or self.stops_at_lines)


class Completion:
    """It finishes by itself at a stop. At an EOS or the length limit, the engine says so."""

    def __init__(self, options: TextOptions, vocabulary: Vocabulary) -> None:
        self._options = options
        self._vocabulary = vocabulary
        self._stops = StopMatcher(options.stop_words)
        if options.stops_at_lines:
            self._stops = LineStops(
                options.stop_words, options.min_indent, options.line_stop_seconds
            )
        self._reply = options.reply and ReplyParser(options.reply, options.streams_calls)
        self._has_calls = False
        self._num_streamed: Counter[str] = Counter()  # characters of arguments, by the call's id
        self._opening = vocabulary.special_ids.issuperset(options.prompt)  # no text comes before
        # A prompt of ids can end inside a character, which the next token completes.
        _, self._partial = split_utf8(vocabulary.join(options.prompt[-4:]))
        # The bytes that token healing has the model write again, and that are not shown.
        self._repeated = sum(len(vocabulary.piece(token)) for token in options.healed)
        if self._repeated:
            self._opening = False
            self._partial = b""
        self._recent: Ids = ()  # as many ids as the longest stop sequence
        self._num_recent = max(map(len, options.stop_sequences), default=0)
        # Tokens after a whole stop, while an earlier stop may still complete and claim them.
        self._undecided: tuple[Token, ...] = ()
        # If the first of them runs past that stop, its part up to there. See `_cut_at_stop`.
        self._cut: tuple[Token, ...] = ()
        self._output = Output(
            options.num_input_tokens, options.end_id, text=options.echo, truncated=options.truncated
        )
        # Without stops, nobody needs the text at once, and tokens are cheaper to read together.
        self._may_defer = not options.has_stops
        self._unread: list[Token] = []
        self._count = 0  # of those that have been read
        self.states = HeldStates(options.hidden_size) if options.hidden_size else None
        self.finished = False

    def score(self, tokens: list[Token]) -> None:
        """Record the probabilities of the prompt's tokens. The first has none."""
        self._output.prompt = [Token(self._options.prompt[0]), *tokens]
        if self._options.describes_tokens:
            self._describe(self._output.prompt)

    def add_cached(self, count: int) -> None:
        """Record that the prefix cache has spared this many of the prompt's tokens."""
        self._output.num_cached_tokens += count

    def extend(self, tokens: list[Token]) -> int:
        """Record generated tokens. Returns their number, without any that follow a stop."""
        self._unread += tokens
        if self._may_defer and len(self._unread) < _MOST_UNREAD:
            return len(tokens)
        return len(tokens) - self._read()

    def _read(self) -> int:
        """Turn the unread tokens into text. Returns how many came after a stop."""
        tokens = self._unread
        self._unread = []
        if not self._add_plain_text(tokens):
            for num_read, token in enumerate(tokens, 1):
                self._push(token)
                if self.finished:
                    return len(tokens) - num_read
        return 0

    def _add_plain_text(self, tokens: list[Token]) -> bool:
        """Nearly always, tokens only add their text. False, with nothing done, if these do more."""
        if self._opening or self._partial or self._repeated or self._num_recent or self._reply:
            return False
        token_ids = [token.id for token in tokens]
        try:
            text = "".join(map(self._vocabulary.texts.__getitem__, token_ids))
        except KeyError:
            return False
        if not (self._options.eos_ids.isdisjoint(token_ids) and self._stops.skip(text)):
            return False
        self._count += len(tokens)
        self._output.text += text
        self._record(tokens)
        return True

    def _push(self, token: Token) -> None:
        options = self._options
        stops = self._stops
        self._count += 1
        is_eos = token.id in options.eos_ids
        earlier_match = stops.match
        text = options.stand_ins.get(token.id, "") if is_eos else self._decode(token.id)
        if self._reply:
            self._output.num_reasoning_tokens += self._reply.in_reasoning
        if is_eos:
            self._finish_reply(by_model=True)
            if (name := self._vocabulary.special_names.get(token.id, "")) in options.stop_words:
                self._output.stop_word = name
        self._write(self._reply.push(text) if self._reply else [text])
        self._undecided += (token,)
        if earlier_match is None or stops.match != earlier_match:
            self._cut = self._cut_at_stop(token)
            num_decided = len(self._undecided) - bool(self._cut)
            self._record(self._undecided[:num_decided])
            self._undecided = self._undecided[num_decided:]
        if stops.stopped or (self._ends_with_stop_sequence(token.id) and self._may_stop()):
            self.finish("stop")

    def finish(self, reason: str) -> None:
        self._read()
        self._record(self._cut)
        self._finish_reply(by_model=reason == "stop")
        # An unfinished character is dropped: a replacement for it would not be the model's.
        self._output.text += self._printable(self._stops.flush())
        if reason == "length" and self._stops.match is not None:
            reason = "stop"
        if reason == "stop" and self._has_calls:
            reason = "tool_calls"
        if self._stops.word:
            self._output.stop_word = self._spelled_out(self._stops.word)
        self._output.finish_reason = reason
        self.finished = True

    def take(self) -> Output:
        """What is new since the last call."""
        self._read()
        output = self._output
        if not (self._count or self.finished):  # an echo waits for the first token
            return output.blank()
        self._output = output.blank()
        if self.states:
            self.states.release_to(output)
        return output

    def fork(self) -> "Completion":
        twin = copy.copy(self)
        twin._unread = list(self._unread)
        twin._stops = copy.copy(self._stops)
        twin._reply = self._reply and self._reply.fork()
        twin._output = self._output.blank()
        twin._output.extend(self._output)
        return twin

    def _may_stop(self) -> bool:
        return self._count >= self._options.min_tokens

    def _write(self, parts: Iterable[Part]) -> None:
        """Stops apply to the answer alone, so that none cuts the reasoning or a call."""
        output = self._output
        stops = self._stops
        for part in parts:
            if stops.stopped:
                return
            if isinstance(part, Reasoning):
                output.reasoning += self._printable(part.text)
            elif isinstance(part, ToolCall | CallPiece):
                if stops.match is None:
                    self._write_call(part)
            elif isinstance(part, Unreadable):
                assert self._options.reply
                text = re.sub(self._options.reply.hidden, "", part.text)
                output.text += self._printable(stops.push(text, active=False))
            elif stops.skip(part):
                output.text += self._printable(part)
            else:
                output.text += self._printable(stops.push(part, self._may_stop()))

    def _write_call(self, part: ToolCall | CallPiece) -> None:
        """A call's last piece goes out with the whole call, so a check of that holds back both."""
        output = self._output
        if isinstance(part, CallPiece):
            output.add_call_part(ToolCall(*part))
            self._num_streamed[part.id] += len(part.arguments)
            return
        output.tool_calls += (part,)
        self._has_calls = True
        if self._options.streams_calls:
            rest = part.arguments[self._num_streamed[part.id] :]
            output.add_call_part(part._replace(arguments=rest))

    def _finish_reply(self, by_model: bool) -> None:
        if self._reply:
            self._write(self._reply.finish(by_model))
            self._reply = None

    def _record(self, tokens: Sequence[Token]) -> None:
        output = self._output
        output.tokens += tokens
        output.cum_log_prob = sum([token.log_prob for token in tokens], output.cum_log_prob)
        if self._options.describes_tokens:
            self._describe(tokens)

    def _cut_at_stop(self, token: Token) -> tuple[Token, ...]:
        """If the token completes a stop and goes on, tokens that spell it up to the stop's end.

        A client that sends its stops as ids reads the answer as ids, and can remove a stop only
        from the very end of their text. The first token carries the original's probability.
        """
        if self._stops.match is None or not self._options.stop_sequences:
            return ()
        if not (excess := len(self._stops.overshoot.encode() + self._partial)):
            return ()
        ids = self._vocabulary.spell(self._vocabulary.piece(token.id)[:-excess])
        return (replace(token, id=ids[0]), *map(Token, ids[1:])) if ids else ()

    def _decode(self, token: int) -> str:
        vocabulary = self._vocabulary
        if token in vocabulary.special_ids:
            return self._options.shown.get(token) or self._options.stand_ins.get(token, "")
        piece = vocabulary.opening_piece(token) if self._opening else vocabulary.piece(token)
        num_hidden = min(self._repeated, len(piece))
        self._repeated -= num_hidden
        self._opening = False
        text, self._partial = split_utf8(self._partial + piece[num_hidden:])
        return text

    def _printable(self, text: str) -> str:
        return text.translate(WITHOUT_STAND_INS) if self._options.stand_ins else text

    def _spelled_out(self, stop: str) -> str:
        """The stop as the request has it, with its special tokens' names for their stand-ins."""
        for token, stand_in in self._options.stand_ins.items():
            stop = stop.replace(stand_in, self._vocabulary.special_names[token])
        return stop

    def _ends_with_stop_sequence(self, token: int) -> bool:
        if not self._num_recent:
            return False
        self._recent = (*self._recent, token)[-self._num_recent :]
        return any(self._recent[-len(ids) :] == ids for ids in self._options.stop_sequences)

    def _describe(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            for token_id in (token.id, *(other for other, _ in token.top)):
                self._output.pieces[token_id] = self._vocabulary.piece(token_id)
