"""Beam search, ranked and ended as transformers does with early_stopping=False."""

import copy

from ..output import Output, Token
from ..scheduling.scheduler import Scheduler
from ..text.planning import Plan
from .generation import Generation


def num_candidates(plan: Plan) -> int:
    """Enough continuations that `beam_width` survive, even if every beam picks every EOS."""
    return max(2, 1 + len(plan.eos_ids)) * plan.request.beam_width


class BeamSearch:
    """Beams are ordinary sequences. Each idles after its step until all have had theirs."""

    def __init__(self, beams: list[Generation], scheduler: Scheduler[Generation]) -> None:
        self._beams, self._scheduler = beams, scheduler  # `beams` is kept current, in place
        self._plan = beams[0].plan
        self._reports: dict[Generation, list[tuple[float, Token]]] = {}
        self._finished: list[tuple[float, Generation]] = []  # best first

    def report(
        self, beam: Generation, candidates: list[tuple[float, Token]]
    ) -> list[Output] | None:
        """Take one beam's continuations. Returns the best sequences once the search has ended."""
        self._reports[beam] = candidates
        if len(self._reports) < len(self._beams):
            return None
        request = self._plan.request
        width, length = request.beam_width, beam.completion.count + 1
        ranked = sorted(
            ((b.score + score, b, token) for b in self._beams for score, token in self._reports[b]),
            key=lambda candidate: -candidate[0],
        )
        self._reports.clear()
        children: list[tuple[Generation, Generation]] = []
        for place, (score, parent, token) in enumerate(ranked[: num_candidates(self._plan)]):
            child = parent.fork()
            child.score = score
            child.tokens.append(token.id)
            child.completion.push(token)
            if not child.completion.finished:
                children.append((parent, child))
            elif place < width:
                self._finished.append((score / length**request.length_penalty, child))
            if len(children) == width:
                break
        self._finished = sorted(self._finished, key=lambda each: -each[0])[:width]
        if not children or (
            len(self._finished) == width
            and children[0][1].score / length**request.length_penalty <= self._finished[-1][0]
        ):
            return [each.completion.take() for _, each in self._finished[: request.num_outputs]]
        for parent, child in children:  # may run out of memory, so before anything is scheduled
            child.state = copy.deepcopy(parent.state)
        self._scheduler.branch(self._beams, children)
        self._beams[:] = [child for _, child in children]
        return None
