"""Speculative decoding: decides which sequences get drafts, and how long these may be."""

from ..executor.proposers import DraftRequest, Proposer
from ..text.planner import Plan
from .scheduler import Scheduler
from .sequence import Sequence


class Speculation:
    def __init__(self, proposer: Proposer, max_drafts: int, cheap_tokens: int) -> None:
        self._proposer, self._max_drafts, self._cheap_tokens = proposer, max_drafts, cheap_tokens
        self.proposed = self.accepted = 0

    def add_drafts(self, scheduler: Scheduler) -> dict[Plan, BaseException]:
        """Fill the room that the next step has to spare. Returns the requests that raised."""
        if not scheduler.running or scheduler.waiting:
            return {}
        most = min(self._max_drafts, self._cheap_tokens // len(scheduler.running) - 1)
        counts = {}
        for each in scheduler.running if most > 0 else ():
            plan, length = each.plan, len(each.tokens)
            left = plan.max_tokens - (length - len(plan.prompt)) - 1
            decoding = each.num_computed == each.next_logit == length - 1
            if decoding and left > 0 and not each.guide and plan.request.beam_width == 1:
                counts[each] = min(most, left)
        return self._propose(counts) if counts else {}

    def accept(self, sequence: Sequence, accepted: int) -> None:
        """Keep what was computed for this many drafts. Later steps overwrite the rest."""
        sequence.num_computed = sequence.next_logit = sequence.next_logit + accepted
        self._proposer.learn(sequence, accepted)
        self.proposed += len(sequence.drafts)
        self.accepted += accepted
        sequence.drafts = []

    def _propose(self, counts: dict[Sequence, int]) -> dict[Plan, BaseException]:
        # Where the last token is still a placeholder, the proposer guesses that one too.
        unknown = {each: len(each.tokens) - each.num_known for each in counts}
        requests = [
            DraftRequest(
                each, each.tokens[:-1] if unknown[each] else each.tokens, count + unknown[each]
            )
            for each, count in counts.items()
        ]
        try:
            for each, draft in zip(counts, self._proposer.propose(requests), strict=True):
                each.drafts = draft[unknown[each] :]
        except BaseException as error:
            if len(counts) == 1:
                return {each.plan: error for each in counts}
            alone = (self._propose({each: count}) for each, count in counts.items())
            return {plan: error for failures in alone for plan, error in failures.items()}
        return {}
