"""One stream of tokens. A request has one for each answer or beam."""

import copy
import secrets
from array import array
from dataclasses import dataclass, field
from itertools import takewhile

from msgspec.structs import replace

from ..api.output import Token
from ..executor.step import Chunk
from ..text.guides import Guide
from .hidden_states import GatheredStates
from .lookahead import Lookahead
from .request import EngineRequest


@dataclass(eq=False)
class Sequence:
    """Invariant: num_computed <= next_logit <= len(tokens).

    Both counters move when a chunk is scheduled, so they include steps that are still running.
    The last token may be a placeholder for the one that such a step is sampling.
    """

    request: EngineRequest
    tokens: list[int]  # the prompt, and then the output
    next_logit: int  # the first position whose logits are still wanted
    index: int = 0  # among the request's outputs
    salt: bytes = b""  # only sequences with the same salt share blocks
    width: int = 1  # the slots that it holds, for itself and the sequences that it will fork
    guide: Guide | None = None  # it has seen the output so far
    scored_prompt: list[Token] | None = None  # until its first output takes it
    hidden_states: GatheredStates | None = None  # if the request asks for them
    num_generated: int = 0  # without a placeholder
    num_cached: int | None = None  # prompt tokens that the prefix cache had when it first ran
    ended: bool = False

    # The rest lasts only while the sequence runs, and starts over after a preemption.
    slot: int | None = None  # its row in the tables that the engine and the executor keep
    drafts: list[int] = field(default_factory=list)  # guesses at what follows `tokens`
    lookahead: Lookahead | None = None  # the guide's masks for these drafts
    num_computed: int = 0  # tokens whose keys and values are in the cache
    num_settled: int = 0  # the same, without the drafts that its latest step accepted
    is_prefilled: bool = False  # it has got as far as logits
    num_counted: int = 0  # tokens that the executor has counted for penalties
    block_table: "array[int]" = field(default_factory=lambda: array("q"))
    window_table: "array[int]" = field(default_factory=lambda: array("q"))  # see cache/windows.py
    window_start: int = 0
    capacity: int = 0  # its blocks reach at least to this position
    block_hashes: list[bytes] = field(default_factory=list)  # of its full blocks

    @property
    def awaits_token(self) -> bool:
        """There is nothing to compute until it is given a token."""
        return self.next_logit >= len(self.tokens)

    @property
    def num_to_compute(self) -> int:
        return len(self.tokens) + len(self.drafts) - self.num_computed

    @property
    def cached_length(self) -> int:
        """The tokens that its blocks must have room for. An encoder's count for their memory."""
        return len(self.tokens) + len(self.drafts) + len(self.request.encoder_prompt)

    @property
    def num_known(self) -> int:
        """How many of its tokens the host knows, which leaves out a placeholder."""
        return len(self.tokens) - (self.tokens[-1] < 0)

    @property
    def num_reusable(self) -> int:
        """How many of its tokens may come from the prefix cache, which has only keys and values."""
        states = self.hidden_states
        return min(self.next_logit, states.end) if states else self.next_logit

    @property
    def is_healing(self) -> bool:
        """Whether the model is writing the end of its prompt again."""
        return self.guide is not None and self.request.grammar is None

    def cut_drafts_to_guide(self) -> None:
        """Drop the drafts from the first that the guide forbids, or that would end the text."""
        if self.guide and self.drafts:
            drafts = list(takewhile(lambda token: token not in self.request.eos_ids, self.drafts))
            self.lookahead = self.lookahead or Lookahead(self.guide)
            self.drafts = drafts[: self.lookahead.follow(drafts)]

    def append(self, token_id: int) -> str:
        """Add a generated token, in place of any placeholder. Returns the finish reason, or ""."""
        request = self.request
        if self.guide:
            self.guide = self.guide.advance(None if token_id in request.eos_ids else token_id)
            self.lookahead = None
        self.tokens[len(request.prompt) + self.num_generated :] = (token_id,)
        self.num_generated += 1
        return request.finish_reason(token_id, self.num_generated)

    def chunk(self, end: int) -> Chunk:
        """Its tokens from `num_computed` up to `end`. Drafts beyond that are dropped."""
        start = self.num_computed
        token_ids = self.tokens[start:end]
        if self.drafts:
            del self.drafts[max(0, end - len(self.tokens)) :]
            token_ids += self.drafts
        num_logits = max(0, start + len(token_ids) - self.next_logit)
        chunk = self.chunk_of(token_ids, num_logits)
        return replace(chunk, num_drafts=len(self.drafts), num_accepted=start - self.num_settled)

    def chunk_of(self, token_ids: list[int], num_logits: int) -> Chunk:
        """For these tokens, which stand at `num_computed`."""
        assert self.slot is not None
        chunk = Chunk(
            token_ids,
            self.num_computed,
            num_logits,
            self.block_table,
            self.slot,
            () if self.num_computed else self.request.encoder_prompt,
            self.request.lora,
            self.window_table,
            self.window_start,
        )
        if prompt := self.request.embedded:
            embedded = prompt.cut(chunk.start, chunk.end)
            return replace(chunk, position_shift=prompt.shift_at(chunk.start), embedded=embedded)
        return chunk

    def end_of_run(self, position: int) -> int:
        """The earliest end of a chunk that has this token, which may see later ones."""
        prompt = self.request.embedded
        return prompt.end_of_run(position) if prompt else position + 1

    def mark_computed(self, chunk: Chunk) -> None:
        """Drafts count only once they have proved right."""
        self.num_computed += len(chunk.token_ids) - len(self.drafts)
        self.num_settled = self.num_computed
        if self.next_logit < self.num_computed:
            self.next_logit = self.num_computed
            self.is_prefilled = True

    def shrink(self) -> bool:
        """Give up the tokens that it can do without. False if it has none."""
        had_drafts = bool(self.drafts)
        self.drafts = []
        return had_drafts

    def reset(self) -> None:
        """Forget all that was computed."""
        self.slot = None
        self.drafts = []
        self.lookahead = None
        self.num_computed = 0
        self.num_settled = 0
        self.is_prefilled = False
        self.num_counted = 0
        self.block_table = array("q")
        self.window_table = array("q")
        self.window_start = 0
        self.capacity = 0
        self.block_hashes = []

    def fork(self) -> "Sequence":
        """A copy that is not running yet."""
        child = copy.copy(self)
        child.tokens = list(self.tokens)
        child.width = 1
        child.reset()
        return child


def first_sequences(request: EngineRequest, prefix_cache: bool) -> list[Sequence]:
    """One for each answer. Beam search starts from one, and forks it."""
    # Without the prefix cache, a salt of its own still lets a request's sequences share the prompt.
    salt = request.cache_salt.encode() if prefix_cache else secrets.token_bytes(16)
    return [
        Sequence(
            request=request,
            tokens=list(request.prompt),
            next_logit=0 if request.scores_prompt else len(request.prompt) - 1,
            index=index,
            salt=b"%d:%b" % (request.lora, salt),  # a LoRA changes the keys and values
            width=request.beams.width if request.beams else 1,
            guide=request.guide and request.guide.copy(),
            scored_prompt=[] if request.scores_prompt else None,
            hidden_states=GatheredStates() if request.with_hidden_states else None,
        )
        for index in range(1 if request.beams else request.num_outputs)
    ]
