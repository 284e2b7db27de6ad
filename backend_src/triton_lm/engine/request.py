"""What the engine takes and gives: token ids, and nothing left to look up."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import Struct

from ..api.errors import RequestError
from ..api.loras import FolderLora
from ..api.output import Token
from ..api.request import Ids, Sampling
from ..api.settings import MAX_SCORED
from ..executor.cache_spec import CacheConfig
from ..executor.embedded_prompt import EmbeddedPrompt
from ..executor.step import Pooled
from ..images.processed import PromptImage
from ..text.completion import Completion, TextOptions
from ..text.guides import Grammar, Guide
from .token_rules import TokenRules

Phase = Literal["prefill", "decode", "end"]


class PenaltyParams(NamedTuple):
    repetition: float
    presence: float
    frequency: float


@dataclass
class BeamParams:
    width: int
    length_penalty: float
    early_stopping: bool | str
    # A stop string ends a beam as an EOS does, so only a search with stops has these two.
    text: TextOptions | None = None
    completion: Completion | None = None  # made from `text`, in the engine's process


@dataclass(eq=False)
class EngineRequest:
    """One prompt. It has been checked, so nothing in it can harm the engine."""

    prompt: list[int]  # what the decoder starts from
    max_tokens: int
    id: int = 0
    call_id: int = 0  # the rows of one call are scheduled as one
    num_outputs: int = 1
    encoder_prompt: list[int] = field(default_factory=list)
    images: list[PromptImage] = field(default_factory=list)  # in order, until they are encoded
    embedded: EmbeddedPrompt | None = None  # what they then become
    pooled: Pooled | None = None  # then `max_tokens` is 0, and its one output has a `vector`
    has_prompt_ids: bool = True  # if not, it is all `embedded`, and `prompt` has only stand-ins
    lora: int = 0  # its number among the settings' LoRAs, from 1; 0 is the base model
    lora_name: str = ""
    folder_lora: FolderLora | None = None  # then `lora` is set once that has a slot
    cache_salt: str = ""
    prompt_field: str = "input_ids"  # for errors

    eos_ids: frozenset[int] = frozenset()  # stop token ids are among them
    min_tokens: int = 0
    has_default_length: bool = False  # `max_tokens` may then shrink with the context

    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    penalties: PenaltyParams | None = None
    rules: TokenRules | None = None
    beams: BeamParams | None = None
    grammar: Grammar | None = None  # it is compiled to `guide`, in the engine's process
    guide: Guide | None = None  # in its starting state

    scores_prompt: bool = False
    num_top_log_probs: int = 0
    with_ranks: bool = False
    with_hidden_states: bool = False

    @property
    def length(self) -> int:
        """The context that it may come to need."""
        return max(len(self.encoder_prompt), len(self.prompt) + self.max_tokens)

    @property
    def needs_tokenizer(self) -> bool:
        return bool(self.grammar or (self.beams and self.beams.text))

    @property
    def _longest_run(self) -> int:
        return self.embedded.longest_run if self.embedded else 1

    def blocks_in(self, cache: CacheConfig) -> int:
        """The most that one of its sequences must hold."""
        return cache.blocks_for(self.length, self._longest_run)

    def fit_to(self, context: int) -> None:
        """The context may have shrunk with the cache since this request was checked."""
        if self.has_default_length and self.length > context:
            room = context - len(self.prompt)
            self.max_tokens = max(min(self.max_tokens, room), self.min_tokens, 1)
        if self.length > context:
            problem = f"its {self.length} tokens exceed the context of {context} tokens"
            raise RequestError(self.prompt_field, problem, "TOO_LONG")

    def fit_images_to(self, cache: CacheConfig) -> None:
        """An image's tokens that see each other need their blocks, and any logits, in one step."""
        run = self._longest_run
        problem = f"this model computes an image's {run} tokens at once"
        if self.scores_prompt and run > MAX_SCORED:
            raise RequestError("return_prompt_log_probs", f"{problem}; the limit is {MAX_SCORED}")
        if self.blocks_in(cache) > cache.num_blocks:
            raise RequestError(
                "images", f"{problem}, which the KV cache has no room for", "TOO_LONG"
            )

    def forced(self, position: int) -> Ids:
        """The only tokens that may follow this many, or none if there is a choice."""
        if not self.rules:
            return ()
        is_last = position + 1 == len(self.prompt) + self.max_tokens
        return self.rules.forced(position, is_last and self.min_tokens < self.max_tokens)

    def finish_reason(self, token_id: int, num_generated: int) -> str:
        """Why an output ends at this token, which `num_generated` includes, or ""."""
        is_eos = token_id in self.eos_ids
        if num_generated < self.max_tokens:
            return "stop" if is_eos else ""
        # An EOS that was forced at the limit has cut the text short.
        was_chosen = is_eos and not self.forced(len(self.prompt) + num_generated - 1)
        return "stop" if was_chosen else "length"


class SequenceOutput(Struct, array_like=True, gc=False):
    """What a step has added to one of a request's outputs."""

    request_id: int
    index: int  # among the request's outputs
    tokens: list[Token]
    finish_reason: str = ""
    prompt: list[Token] | None = None  # if it is scored, its tokens after the first, once
    num_cached_tokens: int = 0  # of the prompt, once
    vector: bytes = b""  # in fp32, for a request that is pooled
    hidden_states: bytes = b""  # [tokens, hidden] in fp32, of the tokens read since the last output


@dataclass
class EngineOutput:
    sequences: list[SequenceOutput] = field(default_factory=list)
    errors: dict[int, RequestError] = field(default_factory=dict)  # by the request that it ended
    # (request id, the phase that one of its sequences began, when on the monotonic clock)
    phases: list[tuple[int, Phase, float]] = field(default_factory=list, compare=False)
