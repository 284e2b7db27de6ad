"""What the engine answers, whichever contract carries it."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Token(NamedTuple):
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


@dataclass
class Output:
    """What one sequence has produced since its last Output. Outputs add up through `extend`."""

    num_input_tokens: int
    end_id: int = 0  # the EOS in force, for contracts that pad with it
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    prompt: list[Token] = field(default_factory=list)  # if scored; the first has no log_prob
    pieces: dict[int, bytes] = field(default_factory=dict)  # each described token's bytes
    finish_reason: str = ""
    cum_log_prob: float = 0.0  # since the sequence began
    reasoning: str = ""
    num_reasoning_tokens: int = 0
    tool_calls: tuple[ToolCall, ...] = ()  # each is whole
    truncated: bool = False  # the prompt was cut to fit
    context: int = 0  # the model's, in the answer to `tokenize_only`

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
        self.truncated |= later.truncated

    def blank(self) -> "Output":
        """An Output that follows this one and adds nothing."""
        return Output(self.num_input_tokens, self.end_id, "", [], [], {}, "", self.cum_log_prob)


Grid = list[list[Output]]  # [row][sequence]


class Update(NamedTuple):
    """One response to a call: the whole answer, or the next part of a stream."""

    grid: Grid
    final: bool

    def size(self) -> int:
        """About how many bytes its tokens become as JSON, which tells the cost of writing it."""
        lists = (each for row in self.grid for out in row for each in (out.tokens, out.prompt))
        return 32 * sum(len(tokens) * (1 + len(tokens[-1].top)) for tokens in lists if tokens)

    def after(self, earlier: "Update") -> "Update":
        """Both as one. `earlier` is used up."""
        for row, more in zip(earlier.grid, self.grid, strict=True):
            for output, later in zip(row, more, strict=True):
                output.extend(later)
        return Update(earlier.grid, self.final)
