"""Beam search, ranked and ended as transformers does."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from ..api.output import Token
from ..executor.step import Beams
from ..text.completion import Completion
from .logit_rows import LogitRow, numbers_of
from .request import BeamParams, EngineRequest, SequenceOutput
from .sampled import all_banned
from .scheduler import Scheduler
from .sequence import Sequence


class _Hypothesis(NamedTuple):
    score: float  # the total log-probability, after penalties
    tokens: list[Token]
    completion: Completion | None  # follows its text, if the request has stop strings
    finish_reason: str = ""


class BeamSearch:
    """Beams are ordinary sequences. After its step, each waits until all have had theirs."""

    def __init__(self, params: BeamParams, beams: list[Sequence], scheduler: Scheduler) -> None:
        """`beams` has the first one. It is the engine's own list, and is kept current in place."""
        (first,) = beams
        self._params = params
        self._request = first.request
        self._beams = beams
        self._scheduler = scheduler
        self._scored_prompt = first.scored_prompt
        self._running = {first: _Hypothesis(0.0, [], params.completion)}
        self._reports: dict[Sequence, list[tuple[float, Token]]] = {}
        self._finished: list[_Hypothesis] = []  # best first, by their length-penalized scores

    def report(self, beam: Sequence, candidates: list[tuple[float, Token]]) -> list[SequenceOutput]:
        """Take one beam's continuations. Returns the best outputs once the search has ended."""
        self._reports[beam] = candidates
        if len(self._reports) < len(self._beams):
            return []
        survivors = self._select()
        self._reports.clear()
        if not survivors or self._is_decided(best_running=survivors[0][1]):
            return self._best()
        self._branch(survivors)
        return []

    def _select(self) -> list[tuple[Sequence, _Hypothesis]]:
        """The best continuations that go on, each with its beam. Those that end are set aside."""
        width = self._params.width
        candidates = [
            (hypothesis.score + score, beam, token)
            for beam, hypothesis in self._running.items()
            for score, token in self._reports[beam]
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        survivors: list[tuple[Sequence, _Hypothesis]] = []
        for place, (score, beam, token) in enumerate(candidates[: _num_candidates(self._request)]):
            hypothesis = self._extend(self._running[beam], token, score)
            if not hypothesis.finish_reason:
                survivors.append((beam, hypothesis))
            elif place < width:
                penalized = self._penalized(score, len(hypothesis.tokens))
                self._finished.append(hypothesis._replace(score=penalized))
            if len(survivors) == width:
                break
        self._finished.sort(key=lambda hypothesis: -hypothesis.score)
        del self._finished[width:]
        return survivors

    def _extend(self, parent: _Hypothesis, token: Token, score: float) -> _Hypothesis:
        tokens = [*parent.tokens, token]
        finish_reason = self._request.finish_reason(token.id, len(tokens))
        completion = parent.completion and parent.completion.fork()
        if completion:
            completion.extend([token])
            if completion.finished:
                finish_reason = "stop"
        return _Hypothesis(score, tokens, completion, finish_reason)

    def _branch(self, survivors: list[tuple[Sequence, _Hypothesis]]) -> None:
        """A beam goes on with its best continuation, and is forked for each of the others."""
        parents = {beam for beam, _ in survivors}
        for beam in self._beams:
            if beam not in parents:  # first, which makes room for the forks
                self._scheduler.remove(beam)
        self._running = {}
        for beam, hypothesis in survivors:
            if beam in self._running:
                child = beam.fork()
                self._scheduler.fork(beam, child)
                self._running[child] = hypothesis
                continue
            self._running[beam] = hypothesis
            if beam.slot is None:  # it was preempted while it waited for the others
                beam.width = 1
                self._scheduler.resume(beam)
        for beam, hypothesis in self._running.items():
            beam.append(hypothesis.tokens[-1].id)
        self._beams[:] = self._running

    def _penalized(self, score: float, length: int) -> float:
        return float(score / length**self._params.length_penalty)

    def _is_decided(self, best_running: _Hypothesis) -> bool:
        """Whether no running beam is expected to beat one that has finished."""
        params = self._params
        if len(self._finished) < params.width:
            return False
        if params.early_stopping is True:
            return True
        length = len(best_running.tokens)
        if params.early_stopping == "never" and params.length_penalty > 0:
            length = self._request.max_tokens  # at which the penalty would favour it most
        return self._penalized(best_running.score, length) <= self._finished[-1].score

    def _best(self) -> list[SequenceOutput]:
        request = self._request
        best = self._finished[: request.num_outputs]
        if request.forced(len(request.prompt)):  # so short an answer may have left no choice
            best += best[-1:] * (request.num_outputs - len(best))
        if len(best) < request.num_outputs:
            raise all_banned()
        return [
            SequenceOutput(
                request.id, index, found.tokens, found.finish_reason, self._scored_prompt
            )
            for index, found in enumerate(best)
        ]


def beam_input(rows: list[LogitRow]) -> Beams[NDArray[Any]] | None:
    rows = [row for row in rows if row.sequence.request.beams]
    if not rows:
        return None
    requests = [row.sequence.request for row in rows]
    renormalized = [
        row
        for row, request in zip(rows, requests, strict=True)
        if request.rules and request.rules.renormalize
    ]
    num_candidates = max(map(_num_candidates, requests))
    return Beams(
        numbers_of(rows), num_candidates, numbers_of(renormalized) if renormalized else None
    )


def _num_candidates(request: EngineRequest) -> int:
    """Enough continuations that the whole width survives, even if every beam picks every EOS."""
    assert request.beams
    return max(2, 1 + len(request.eos_ids)) * request.beams.width
