"""What `generate` and `chat` return."""

from dataclasses import dataclass, field

from ..api.errors import RequestError
from ..api.output import Output, Token, ToolCall
from ..api.request import Request


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    finish_reason: str
    reasoning: str  # with return_reasoning
    tool_calls: list[ToolCall]
    log_probs: list[Token]  # with return_log_probs or num_top_log_probs


@dataclass(frozen=True)
class Result:
    """Of one prompt. It has several answers with num_return_sequences or beam_width."""

    answers: list[Answer] = field(default_factory=list)
    num_input_tokens: int = 0
    prompt_log_probs: list[Token] = field(default_factory=list)  # from the second token on
    error: RequestError | None = None  # only with raise_errors=False, and then without answers

    @property
    def text(self) -> str:
        """The first answer's. It raises the error of a prompt that has failed."""
        if self.error:
            raise self.error
        return self.answers[0].text


def result_of(request: Request, outputs: list[Output]) -> Result:
    is_scored = request.return_log_probs or request.num_top_log_probs
    answers = [
        Answer(
            text=output.text,
            token_ids=[token.id for token in output.tokens],
            finish_reason=output.finish_reason,
            reasoning=output.reasoning,
            tool_calls=list(output.tool_calls),
            log_probs=output.tokens if is_scored else [],
        )
        for output in outputs
    ]
    return Result(answers, outputs[0].num_input_tokens, outputs[0].prompt[1:])
