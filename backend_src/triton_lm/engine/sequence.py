"""One stream of tokens. A request has one for each answer or beam."""

import copy
import secrets
from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

from ..text.completion import Completion
from ..text.guides import Guide
from ..text.plan import Plan
from ..text.vocabulary import Vocabulary


@dataclass(eq=False)
class Sequence:
    """Invariant: num_computed <= next_logit <= len(tokens).

    Both counters move when a chunk is scheduled, so they include steps that are still running.
    The last token may be a placeholder for the one that such a step is sampling.
    """

    tokens: list[int]  # the prompt, and then the output
    next_logit: int  # the first position whose logits are still wanted
    plan: Plan
    completion: Completion
    index: int = 0  # among the request's sequences
    group: Hashable = field(default_factory=object)  # what the scheduler treats as one request
    salt: bytes = b""  # only sequences with the same salt share blocks
    encoder_tokens: list[int] = field(default_factory=list)
    width: int = 1  # how many running sequences it counts as; more for a search's first beam
    guide: Guide | None = None  # it has seen the output so far
    beam_score: float = 0.0  # the total log-probability, after penalties
    ended: bool = False
    output_snapshot: bytes = b""  # the hash of the latest snapshot inside its output

    # The rest lasts only while the sequence runs, and starts over after a preemption.
    drafts: list[int] = field(default_factory=list)  # guesses at what follows `tokens`
    num_computed: int = 0  # tokens whose keys and values are in the cache
    num_counted: int = 0  # tokens that the executor has counted for penalties
    block_table: "array[int]" = field(default_factory=lambda: array("q"))
    block_hashes: list[bytes] = field(default_factory=list)  # of its full blocks
    snapshot_points: tuple[int, ...] = ()  # where its prefill pauses, to have its state saved
    slot: int | None = None  # None unless it runs

    @property
    def awaits_token(self) -> bool:
        """There is nothing to compute until it gets a token, as when a beam waits for others."""
        return self.next_logit >= len(self.tokens)

    @property
    def cached_length(self) -> int:
        """The tokens that its blocks must have room for. An encoder's count for their memory."""
        return len(self.tokens) + len(self.drafts) + len(self.encoder_tokens)

    @property
    def num_known(self) -> int:
        """How many of its tokens the host knows, which leaves out a placeholder."""
        return len(self.tokens) - (self.tokens[-1] < 0)

    def reset(self) -> None:
        """Forget all that was computed."""
        self.drafts, self.block_table, self.block_hashes = [], array("q"), []
        self.num_computed, self.num_counted, self.slot = 0, 0, None
        self.snapshot_points = ()

    def fork(self) -> "Sequence":
        """A copy that is not running yet."""
        twin = copy.copy(self)
        twin.tokens, twin.completion, twin.width = list(self.tokens), self.completion.fork(), 1
        twin.reset()
        return twin


def first_sequences(
    plan: Plan, vocabulary: Vocabulary, prefix_cache: bool, group: Hashable = None
) -> list[Sequence]:
    """One for each answer. Beam search starts from one, and forks it."""
    request = plan.request
    # Without the prefix cache, a salt of its own still lets a request's sequences share the prompt.
    salt = request.cache_salt.encode() if prefix_cache else secrets.token_bytes(16)
    return [
        Sequence(
            tokens=list(plan.prompt),
            next_logit=0 if plan.score_prompt else len(plan.prompt) - 1,
            plan=plan,
            completion=Completion(plan, vocabulary),
            index=index,
            group=group or plan,
            salt=b"%d:%b" % (plan.lora, salt),  # a LoRA changes the keys and values
            encoder_tokens=plan.encoder_prompt,
            width=request.beam_width,
            guide=plan.guide and plan.guide.copy(),
        )
        for index in range(request.num_outputs if request.beam_width == 1 else 1)
    ]
