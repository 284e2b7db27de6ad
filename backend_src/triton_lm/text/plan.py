"""What the engine takes: a request that has been resolved against the checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ..api.output import Output
from ..api.request import Ids, Request, Sampling
from .guides import Guide
from .replies.parser import ReplyPlan
from .token_rules import TokenRules


@dataclass(eq=False)
class Plan:
    """A request with nothing left to look up, and nothing in it that can harm the engine."""

    request: Request
    lora: int  # its number among the settings' LoRAs, from 1; 0 is the base model
    prompt: list[int]  # what the decoder starts from
    encoder_prompt: list[int]  # empty unless the model is an encoder-decoder
    healed: list[int]  # taken off the prompt's end, for the model to write again
    truncated: bool
    echo: str
    max_tokens: int
    score_prompt: bool
    sampling: Sampling
    seed: int
    penalties: tuple[float, float, float]  # repetition, presence and frequency
    end_id: int
    eos_ids: frozenset[int]  # end the text and are not printed; stop token ids are among them
    stop_words: tuple[str, ...]
    shown: Mapping[int, str]  # the special tokens that add their names to the text
    stand_ins: Mapping[int, str]  # for the other special tokens that are part of a stop word
    reply: ReplyPlan | None  # None unless the text has reasoning or tool calls to set apart
    banned: dict[int, dict[Ids, list[int]]]  # length -> preceding tokens -> what may not follow
    rules: TokenRules | None
    guide: Guide | None  # in its starting state

    @cached_property
    def has_penalties(self) -> bool:
        return self.penalties != (1, 0, 0)

    @cached_property
    def has_biases(self) -> bool:
        return bool(self.request.logit_bias or self.banned or self.request.min_tokens or self.rules)

    @cached_property
    def needs_last_token(self) -> bool:
        """Whether, even with no guide, the host must see each token before the next step."""
        has_bad_phrases = any(length > 0 for length in self.banned)
        rules_look_back = self.rules is not None and self.rules.lookback > 0
        return self.request.beam_width > 1 or has_bad_phrases or rules_look_back

    @cached_property
    def is_plain_greedy(self) -> bool:
        """Whether each step only takes the best logit, and so needs no SamplingInput."""
        request = self.request
        shaped = self.sampling.temperature or self.has_penalties or self.needs_last_token
        reported = self.score_prompt or request.num_top_log_probs or request.describe_tokens
        return not (shaped or self.guide or self.has_biases or reported)

    @property
    def length(self) -> int:
        """The context that it may come to need."""
        return max(len(self.encoder_prompt), len(self.prompt) + self.max_tokens)

    def forced(self, position: int) -> Ids:
        """The only tokens that may follow this many, or none if there is a choice."""
        is_last = position + 1 == len(self.prompt) + self.max_tokens
        may_end = self.request.min_tokens < self.max_tokens
        return self.rules.forced(position, is_last and may_end) if self.rules else ()

    def blank(self) -> Output:
        """A sequence's output before it has begun."""
        return Output(len(self.encoder_prompt or self.prompt), self.end_id)
