"""Reads the rows of a StepOutput as Tokens."""

from itertools import repeat
from math import inf

import numpy as np

from ..api.output import Token
from ..executor.step import StepOutput

LOWEST_LOG_PROB = -9999.0  # stands for minus infinity, which JSON cannot carry


class SampledRows:
    def __init__(self, output: StepOutput) -> None:
        self._output = output
        log_probs = np.maximum(output.log_probs, LOWEST_LOG_PROB).tolist()
        ranks = repeat(0) if output.ranks is None else output.ranks.tolist()
        self.tokens = list(map(Token, output.token_ids.tolist(), log_probs, repeat(()), ranks))
        self.not_finite = set(np.isnan(output.log_probs).nonzero()[0].tolist())
        self.all_banned = set((output.best_scores == -inf).nonzero()[0].tolist())

    def with_top(self, row: int, num_top: int) -> Token:
        """The row's token, with that many of the likeliest alternatives."""
        return _ranked(self.tokens[row], self._top(row, num_top))

    def candidates(self, row: int, num_top: int) -> list[tuple[float, Token]]:
        """A beam's best continuations, each with its score after penalties."""
        output, top = self._output, self._top(row, num_top)
        columns = output.candidate_scores, output.candidate_ids, output.candidate_log_probs
        return [
            (score, _ranked(Token(token_id, max(log_prob, LOWEST_LOG_PROB)), top))
            for score, token_id, log_prob in zip(
                *(x[row].tolist() for x in columns if x is not None), strict=True
            )
            if score > -inf
        ]

    def _top(self, row: int, count: int) -> tuple[tuple[int, float], ...]:
        ids, log_probs = self._output.top_ids, self._output.top_log_probs
        if ids is None or log_probs is None:
            return ()
        finite = log_probs[row, :count].clip(min=LOWEST_LOG_PROB)
        return tuple(zip(ids[row, :count].tolist(), finite.tolist(), strict=True))


def _ranked(token: Token, top: tuple[tuple[int, float], ...]) -> Token:
    """Where tokens tie, the rank must agree with the order of the alternatives."""
    rank = next((n for n, (other, _) in enumerate(top, 1) if other == token.id), token.rank)
    return token._replace(top=top, rank=rank)
