"""The records that pass between the engine and an executor: plain arrays, and nothing live.

A step computes one chunk of tokens for each of S sequences, T tokens in all. The last tokens of a
chunk may ask for logits. Those are the step's R logit rows, in order, and each gives one token.
Here and in the sampler, a row is always a logit row.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Array = TypeVar("Array")  # a numpy array, or a tensor once the sampler has uploaded it


def placeholder(row: int) -> int:
    """The negative token id that means "what this row of the previous step sampled"."""
    return -1 - row


def ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


@dataclass(frozen=True)
class Embedded:
    """What a stretch of n tokens has that their ids do not tell. N of them are given as vectors."""

    places: Ints  # [N] which of the n, ascending
    # [N, depth, hidden]. The first replaces the token's embedding. Some models add one more to the
    # output of each of their first layers.
    vectors: Floats
    positions: Ints  # [axes, n] as the model counts them: on one axis, or by time, row and column
    ahead: Ints  # [n] how many later tokens each one sees in a two-way layer


class Pooled(NamedTuple):
    """The parts of a prompt for which a model gives one vector, in place of logits."""

    second_start: int  # where a pair's second text begins, whose token type is 1; else its length
    first_pooled: int = 0  # the tokens before this one, an instruction, do not count in the pooling


class Chunk(Struct, frozen=True, gc=False):
    """One sequence's part of a step: consecutive tokens, from the position `start` on."""

    token_ids: list[int]
    start: int
    num_logits: int  # of its last tokens
    block_table: "array[int]"  # the cache blocks that hold the sequence, as 64-bit integers
    slot: int = 0  # where the executor keeps what else belongs to the sequence
    encoder_token_ids: Sequence[int] = ()  # an encoder's prompt comes with the first chunk
    lora: int = 0  # its number among the settings' LoRAs, from 1; 0 is the base model
    window_table: "array[int]" = array("q")  # these two are as in engine/cache/windows.py
    window_start: int = 0
    num_drafts: int = 0  # of its last tokens, which the next chunk may take back
    num_accepted: int = 0  # the tokens right before `start` that were computed as drafts
    position_shift: int = 0  # the model's count of positions, less ours
    embedded: Embedded | None = None  # for all its tokens, if any of them is given as a vector

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def logit_positions(self) -> range:
        return range(self.end - self.num_logits, self.end)

    @property
    def cost(self) -> int:
        """The tokens that it takes from a step's budget."""
        return len(self.token_ids) + len(self.encoder_token_ids)


@dataclass(frozen=True)
class ForwardInput:
    """A step's chunks as columns, and the changes to the cache that must come before them."""

    token_ids: Ints  # [T]
    num_tokens: Ints  # [S]
    starts: Ints  # [S]
    num_logits: Ints  # [S]
    block_tables: Ints  # one table after another
    num_blocks: Ints  # [S]
    window_tables: Ints  # likewise
    num_window_blocks: Ints  # [S]
    window_starts: Ints  # [S]
    slots: Ints  # [S]
    encoder_token_ids: Ints  # one prompt after another
    num_encoder_tokens: Ints  # [S]
    loras: Ints  # [S]
    num_drafts: Ints  # [S]
    num_accepted: Ints  # [S]
    position_shifts: Ints  # [S]
    # These four are the fields of an Embedded for all T tokens. They are empty if no chunk has one.
    vector_places: Ints
    vectors: Floats
    axis_positions: Ints
    ahead: Ints
    block_copies: Ints  # [copies, 2] source and target
    state_copies: Ints  # [copies, 2] source and target; all are read before any is written
    freed_states: Ints  # freed after the sources are read, and before the targets are written
    # After those, recurrent states are loaded from snapshots, and then saved to others.
    snapshot_loads: Ints  # [loads, 2] snapshot and state index
    snapshot_saves: Ints  # [saves, 2] snapshot and state index
    # Which of the T tokens give their last hidden states.
    hidden_rows: Ints = field(default_factory=lambda: ints(()))

    @classmethod
    def of(
        cls,
        chunks: Iterable[Chunk],
        block_copies: Iterable[tuple[int, int]] = (),
        state_copies: Iterable[tuple[int, int]] = (),
        freed_states: Iterable[int] = (),
        snapshot_loads: Iterable[tuple[int, int]] = (),
        snapshot_saves: Iterable[tuple[int, int]] = (),
    ) -> "ForwardInput":
        chunks = list(chunks)
        (
            tokens,
            starts,
            num_logits,
            tables,
            states,
            prompts,
            loras,
            windows,
            window_starts,
            num_drafts,
            num_accepted,
            position_shifts,
            parts,
        ) = zip(*map(astuple, chunks), strict=True)
        embedded = _joined(chunks) if any(parts) else _NOT_EMBEDDED
        return cls(
            token_ids=ints(chain.from_iterable(tokens)),
            num_tokens=ints(map(len, tokens)),
            starts=ints(starts),
            num_logits=ints(num_logits),
            block_tables=np.frombuffer(b"".join(tables), np.int64),
            num_blocks=ints(map(len, tables)),
            window_tables=np.frombuffer(b"".join(windows), np.int64),
            num_window_blocks=ints(map(len, windows)),
            window_starts=ints(window_starts),
            slots=ints(states),
            encoder_token_ids=ints(chain.from_iterable(prompts)),
            num_encoder_tokens=ints(map(len, prompts)),
            loras=ints(loras),
            num_drafts=ints(num_drafts),
            num_accepted=ints(num_accepted),
            position_shifts=ints(position_shifts),
            vector_places=embedded.places,
            vectors=embedded.vectors,
            axis_positions=embedded.positions,
            ahead=embedded.ahead,
            block_copies=ints(chain(*block_copies)).reshape(-1, 2),
            state_copies=ints(chain(*state_copies)).reshape(-1, 2),
            freed_states=ints(freed_states),
            snapshot_loads=ints(chain(*snapshot_loads)).reshape(-1, 2),
            snapshot_saves=ints(chain(*snapshot_saves)).reshape(-1, 2),
        )


_NOT_EMBEDDED = Embedded(ints(()), np.zeros(0, np.float32), ints(()), ints(()))


def _joined(chunks: list[Chunk]) -> Embedded:
    """One for the tokens of all chunks."""
    parts = [chunk.embedded for chunk in chunks if chunk.embedded]
    num_tokens = sum(len(chunk.token_ids) for chunk in chunks)
    # Beside an image, input embeddings repeat their one axis, and add zeros to the layers.
    num_axes = max(len(part.positions) for part in parts)
    depth = max(part.vectors.shape[1] for part in parts)
    positions = np.empty((num_axes, num_tokens), np.int64)
    ahead = np.zeros(num_tokens, np.int64)
    places = []
    first = 0
    for chunk in chunks:
        rows = slice(first, first + len(chunk.token_ids))
        if chunk.embedded:
            positions[:, rows] = chunk.embedded.positions
            ahead[rows] = chunk.embedded.ahead
            places.append(first + chunk.embedded.places)
        else:
            positions[:, rows] = np.arange(chunk.start, chunk.end) + chunk.position_shift
        first = rows.stop
    vectors = np.concatenate([_deepened(part.vectors, depth) for part in parts])
    return Embedded(np.concatenate(places), vectors, positions, ahead)


def _deepened(vectors: Floats, depth: int) -> Floats:
    missing = depth - vectors.shape[1]
    return np.pad(vectors, [(0, 0), (0, missing), (0, 0)]) if missing else vectors


@dataclass(frozen=True)
class Cells(Generic[Array]):
    """Single logits: one row for each token."""

    rows: Array
    token_ids: Array


@dataclass(frozen=True)
class Beams(Generic[Array]):
    """Rows of a beam search, which report their best continuations."""

    rows: Array
    num_candidates: int
    renormalized_rows: Array | None = None  # their final scores become log-probabilities again


@dataclass(frozen=True)
class Biases(Generic[Array]):
    """Amounts to add to single logits. A ban adds minus infinity."""

    rows: Array
    token_ids: Array
    amounts: Array


@dataclass(frozen=True)
class Penalties(Generic[Array]):
    """P rows with a penalty. The executor counts each sequence's tokens, so only new ones come."""

    rows: Array  # [P]
    slots: Array  # [P]
    repetition: Array  # [P]
    presence: Array  # [P]
    frequency: Array  # [P]
    cleared_states: Array  # these start from no tokens
    prompt_tokens: Array  # [n, 2] state index and token id
    output_tokens: Array  # [n, 2] state index and token id
    draft_tokens: Array  # [n, 2] index among the P, and a token id that counts in this step only


@dataclass(frozen=True)
class Masks(Generic[Array]):
    """Rows that follow a guide."""

    rows: Array
    bits: Array  # [rows, vocab / 8] bytes, with a set bit for each token that is allowed


@dataclass(frozen=True)
class Draws(Generic[Array]):
    """Rows whose token is drawn at random. All other rows take their best token."""

    rows: Array
    seeds: Array
    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array


@dataclass(frozen=True)
class SamplingInput(Generic[Array]):
    """How to choose each row's token. A part that no row uses is None."""

    num_top_log_probs: int = 0
    with_ranks: bool = False
    scoring: Cells[Array] | None = None  # rows inside a prompt report the prompt's own next token
    beams: Beams[Array] | None = None
    biases: Biases[Array] | None = None
    penalties: Penalties[Array] | None = None
    forced: Cells[Array] | None = None  # these get the score 0, and the rest of their rows a ban
    masks: Masks[Array] | None = None
    draws: Draws[Array] | None = None


@dataclass(frozen=True)
class StepInput:
    forward: ForwardInput
    sampling: SamplingInput[NDArray[Any]]
    # For a draft head: the token that follows each chunk without logits.
    next_token_ids: Ints = field(default_factory=lambda: ints(()))
    pooled: Sequence[Pooled] | None = None  # [S] for a model that pools; a chunk is then a prompt


@dataclass(frozen=True)
class StepOutput:
    """Log-probabilities are those of the raw logits, and NaN if the logits are not finite."""

    token_ids: Ints  # [R]
    log_probs: Floats  # [R]
    best_scores: Floats  # [R] after penalties; minus infinity if every token is banned
    pooled: Floats | None = None  # [S, size] all that a model that pools gives
    ranks: Ints | None = None  # [R] 1 is the likeliest token
    top_ids: Ints | None = None  # [R, num_top_log_probs] likeliest first
    top_log_probs: Floats | None = None
    candidate_ids: Ints | None = None  # [R, num_candidates] best score first
    candidate_log_probs: Floats | None = None
    candidate_scores: Floats | None = None
    hidden_states: Floats | None = None  # [hidden_rows, hidden]
