"""Beam search, ranked and ended as transformers does."""

from ..api.output import Output, Token
from ..text.plan import Plan
from .scheduler import Scheduler
from .sequence import Sequence


def num_candidates(plan: Plan) -> int:
    """Enough continuations that `beam_width` survive, even if every beam picks every EOS."""
    return max(2, 1 + len(plan.eos_ids)) * plan.request.beam_width


class BeamSearch:
    """Beams are ordinary sequences. After its step, each waits until all have had theirs."""

    def __init__(self, beams: list[Sequence], scheduler: Scheduler) -> None:
        self._beams, self._scheduler = beams, scheduler  # `beams` is kept current, in place
        self._plan = beams[0].plan
        self._reports: dict[Sequence, list[tuple[float, Token]]] = {}
        self._finished: list[tuple[float, Sequence]] = []  # best first

    def report(self, beam: Sequence, candidates: list[tuple[float, Token]]) -> list[Output] | None:
        """Take one beam's continuations. Returns the best sequences once the search has ended."""
        self._reports[beam] = candidates
        if len(self._reports) < len(self._beams):
            return None
        request = self._plan.request
        width, length = request.beam_width, beam.completion.count + 1
        ranked = sorted(
            (
                (b.beam_score + score, b, token)
                for b in self._beams
                for score, token in self._reports[b]
            ),
            key=lambda candidate: -candidate[0],
        )
        self._reports.clear()
        children: list[tuple[Sequence, Sequence]] = []
        for place, (score, parent, token) in enumerate(ranked[: num_candidates(self._plan)]):
            child = parent.fork()
            child.beam_score = score
            child.tokens.append(token.id)
            child.completion.push(token)
            if not child.completion.finished:
                children.append((parent, child))
            elif place < width:
                self._finished.append((score / length**request.length_penalty, child))
            if len(children) == width:
                break
        self._finished = sorted(self._finished, key=lambda each: -each[0])[:width]
        if not children or self._is_decided(children[0][1].beam_score, length):
            return self._best()
        self._scheduler.branch(self._beams, children)
        self._beams[:] = [child for _, child in children]
        return None

    def _is_decided(self, best_running_score: float, length: int) -> bool:
        """Whether no running beam is expected to beat one that has finished."""
        request = self._plan.request
        if len(self._finished) < request.beam_width:
            return False
        if request.early_stopping is True:
            return True
        if request.early_stopping == "never" and request.length_penalty > 0:
            length = self._plan.max_tokens  # at which the penalty would favour it most
        return bool(best_running_score / length**request.length_penalty <= self._finished[-1][0])

    def _best(self) -> list[Output]:
        plan, count = self._plan, self._plan.request.num_outputs
        outputs = [beam.completion.take() for _, beam in self._finished[:count]]
        if plan.forced(len(plan.prompt)):  # in so short an answer, there may have been no choice
            outputs += outputs[-1:] * (count - len(outputs))
        return outputs
