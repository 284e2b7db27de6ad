"""Replies that are a series of messages, each with a header that says what it is for.

In Harmony, the prompt ends with <|start|>assistant, and a reply may go on:
<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>
"""

import re
from dataclasses import astuple, dataclass

from ...api.chat import Json


@dataclass(frozen=True)
class Channels:
    """A message is: start HEADER TEXT end. The format's spelling has the header of a call."""

    start: str
    end: str
    turn_ends: tuple[str, ...]  # the tokens with which the model ends its reply
    # The headers as the template writes them. A preamble is what the user is told before a call.
    reasoning: str
    preamble: str
    answer: str
    # Patterns for a start and its header, as a free model varies them.
    reasoning_pattern: str
    any_pattern: str  # also for each part of one that the text's end has cut
    closes_answer: bool = False  # the last message has its `end` too, before the turn's

    @property
    def tokens(self) -> list[str]:
        """The names of the control tokens in all of the above."""
        text = str(astuple(self)).replace("\\", "")
        return sorted(set(re.findall(r"<\|\w+\|>", text)))

    @property
    def markup(self) -> str:
        """A pattern for all that is not a message's text."""
        return "|".join([self.any_pattern, *map(re.escape, self.tokens)])

    def fields(self, call_pattern: str | None) -> Json:
        """The reasoning and the answer, as fields of a response template."""
        no_call = f"(?!{call_pattern})" if call_pattern else ""
        return {
            "reasoning_content": {
                "open_pattern": no_call + self.reasoning_pattern,
                "close": [self.end, *self.turn_ends],
                "transform": "{content}",  # which a pattern with named groups must have
            },
            # This field takes all other text. What closes it is dropped, and it opens again.
            "content": {"close_pattern": f"{no_call}(?:{self.markup})", "transform": "{content}"},
        }
