"""Reads the rows of a StepOutput as Tokens, and its hidden states."""

from math import inf

import numpy as np

from ..api.errors import RequestError
from ..api.output import Token
from ..executor.step import Floats, StepOutput
from .batch import Batch
from .request import EngineRequest
from .sequence import Sequence

LOWEST_LOG_PROB = -9999.0  # stands for minus infinity, which JSON cannot carry


class NotFinite(Exception):
    """A row's logits hold a NaN or an infinity."""


def all_banned() -> RequestError:
    problem = "together with min_tokens, no_repeat_ngram_size and any guide, they leave no token"
    return RequestError("bad_words", problem)


class SampledRows:
    def __init__(self, output: StepOutput) -> None:
        self._output = output
        log_probs = np.maximum(output.log_probs, LOWEST_LOG_PROB).tolist()
        self._tokens = list(map(Token, output.token_ids.tolist(), log_probs))
        self._not_finite = set(np.isnan(output.log_probs).nonzero()[0].tolist())
        self._all_banned = set((output.best_scores == -inf).nonzero()[0].tolist())

    def token(self, row: int, request: EngineRequest) -> Token:
        """The row's token, with the details that the request wants."""
        if row in self._not_finite:
            raise NotFinite
        if row in self._all_banned:
            raise all_banned()
        token = self._tokens[row]
        if not (request.num_top_log_probs or request.with_ranks):
            return token
        ranks = self._output.ranks
        rank = 0 if ranks is None else int(ranks[row])
        return _ranked(token.id, token.log_prob, self._top(row, request), rank)

    def pooled(self, row: int) -> bytes:
        assert self._output.pooled is not None
        vector = self._output.pooled[row]
        if not np.isfinite(vector).all():
            raise NotFinite
        return bytes(vector.data)

    def candidates(self, row: int, request: EngineRequest) -> list[tuple[float, Token]]:
        """A beam's best continuations, each with its score after penalties."""
        if row in self._not_finite:
            raise NotFinite
        output = self._output
        top = self._top(row, request)
        columns = output.candidate_scores, output.candidate_ids, output.candidate_log_probs
        values = (column[row].tolist() for column in columns if column is not None)
        return [
            (score, _ranked(token_id, max(log_prob, LOWEST_LOG_PROB), top, rank=0))
            for score, token_id, log_prob in zip(*values, strict=True)
            if score > -inf
        ]

    def _top(self, row: int, request: EngineRequest) -> tuple[tuple[int, float], ...]:
        output = self._output
        if output.top_ids is None or output.top_log_probs is None:
            return ()
        count = request.num_top_log_probs
        log_probs = output.top_log_probs[row, :count].clip(min=LOWEST_LOG_PROB)
        return tuple(zip(output.top_ids[row, :count].tolist(), log_probs.tolist(), strict=True))


def hand_out_states(batch: Batch, states: Floats) -> None:
    """`states` has a row for each token of the sequences that ask for them."""
    for sequence, chunk in batch.chunks.items():
        if sequence.hidden_states:
            own, states = np.split(states, [len(chunk.token_ids)])
            if not sequence.ended:
                sequence.hidden_states.add(chunk.start, own)


def take_states(sequence: Sequence) -> bytes:
    """For the sequence's next output. The model has not read the newest token."""
    assert sequence.hidden_states
    end = len(sequence.request.prompt) + max(0, sequence.num_generated - 1)
    states = sequence.hidden_states.take(end)
    if not np.isfinite(states).all():
        raise NotFinite
    return states.tobytes()


def _ranked(token_id: int, log_prob: float, top: tuple[tuple[int, float], ...], rank: int) -> Token:
    """Where tokens tie, the rank must agree with the order of the alternatives."""
    places = (place for place, (other, _) in enumerate(top, 1) if other == token_id)
    return Token(token_id, log_prob, top, next(places, rank))
