"""What a model answers, whichever contract carries it.

These are made for every token and every chunk, so they are msgspec's structs, which are built and
encoded in C.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec import Struct, field

UNCOUNTED = -1  # as `num_input_tokens`: the answer is from a graph that does not count tokens


class Token(Struct, frozen=True, array_like=True, gc=False):
    id: int
    log_prob: float = 0.0  # of the raw logits
    top: tuple[tuple[int, float], ...] = ()  # (id, log_prob), best first
    rank: int = 0  # 1 is the likeliest; 0 is unknown


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # a JSON object

    def as_openai(self) -> dict[str, object]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class Output(Struct, omit_defaults=True):
    """What one sequence has produced since its last Output. Outputs add up through `extend`."""

    num_input_tokens: int
    end_id: int = 0  # the EOS in force, for contracts that pad with it
    cum_log_prob: float = 0.0  # since the sequence began
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    prompt: list[Token] = field(default_factory=list)  # if scored; the first has no log_prob
    pieces: dict[int, bytes] = field(default_factory=dict)  # each described token's bytes
    finish_reason: str = ""
    reasoning: str = ""
    num_reasoning_tokens: int = 0
    tool_calls: tuple[ToolCall, ...] = ()  # each is whole
    # With `stream_calls`: the same calls as they are written, one after another. A part has its
    # call's id and name, and the next piece of its arguments. The last piece comes with the whole
    # call. So the parts of a call that is cut short or malformed never add up to valid JSON.
    call_parts: tuple[ToolCall, ...] = ()
    num_cached_tokens: int = 0  # of the input, which the prefix cache has spared
    stop_word: str = ""  # the one that ended the text, if any did
    truncated: bool = False  # the prompt was cut to fit
    context: int = 0  # the model's, in the answer to `tokenize_only`
    hidden_states: bytes = b""  # [tokens, hidden_size] in fp32, of the tokens that the model read
    hidden_size: int = 0  # if the request asks for them

    def extend(self, later: "Output") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.prompt += later.prompt
        self.pieces |= later.pieces
        self.finish_reason = later.finish_reason or self.finish_reason
        self.cum_log_prob = later.cum_log_prob
        self.reasoning += later.reasoning
        self.num_reasoning_tokens += later.num_reasoning_tokens
        self.tool_calls += later.tool_calls
        for part in later.call_parts:
            self.add_call_part(part)
        self.num_cached_tokens += later.num_cached_tokens
        self.stop_word = later.stop_word or self.stop_word
        self.truncated |= later.truncated
        self.hidden_states += later.hidden_states
        self.hidden_size = later.hidden_size or self.hidden_size

    def add_call_part(self, part: ToolCall) -> None:
        parts = self.call_parts
        if parts and parts[-1].id == part.id:
            part = part._replace(arguments=parts[-1].arguments + part.arguments)
            parts = parts[:-1]
        self.call_parts = (*parts, part)

    def blank(self) -> "Output":
        """An Output that follows this one and adds nothing."""
        return Output(self.num_input_tokens, self.end_id, self.cum_log_prob)


Grid = list[list[Output]]  # [row][sequence]


class Update(Struct, array_like=True):
    """One response to a call: the whole answer, or the next part of a stream."""

    grid: Grid
    final: bool

    def size(self) -> int:
        """About how many bytes it becomes as JSON, which tells the cost of writing it."""
        size = 0
        for row in self.grid:
            for output in row:
                size += len(output.text) + len(output.hidden_states)
                for part in output.call_parts:
                    size += len(part.arguments)
                for tokens in (output.tokens, output.prompt):
                    if tokens:
                        size += 32 * len(tokens) * (1 + len(tokens[-1].top))
        return size

    def after(self, earlier: "Update") -> "Update":
        """Both as one. `earlier` is used up."""
        for row, more in zip(earlier.grid, self.grid, strict=True):
            for output, later in zip(row, more, strict=True):
                output.extend(later)
        return Update(earlier.grid, self.final)


# Takes a stream's updates before the last. It may first get None: the call has passed its checks.
Send = Callable[[Update | None], Awaitable[None]]
