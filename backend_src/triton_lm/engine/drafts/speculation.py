"""Decides which sequences get drafts and how long these may be, and asks the proposers."""

from ...text.plan import Plan
from ..scheduler import Scheduler
from ..sequence import Sequence
from .policy import StepTimer
from .proposer import DraftRequest, Proposer


class Speculation:
    def __init__(
        self, proposers: list[Proposer], timer: StepTimer, max_drafts: int, cheap_tokens: int
    ) -> None:
        """A proposer is asked only about the sequences for which those before it had no draft."""
        self.proposers, self._timer = proposers, timer
        self._max_drafts, self._cheap_tokens = max_drafts, cheap_tokens
        self._proposer_of: dict[Sequence, Proposer] = {}  # for the drafts of the latest step
        self.needs_last_token = False  # whether the engine must not run ahead of that step
        self.proposed = self.accepted = 0

    def add_drafts(self, scheduler: Scheduler) -> dict[Plan, BaseException]:
        """Fill the room that the next step has to spare. Returns the requests that raised."""
        self._timer.stop(len(scheduler.running))
        self._proposer_of, self.needs_last_token = {}, False
        if not scheduler.running or scheduler.waiting:
            return {}
        most = min(self._max_drafts, self._cheap_tokens // len(scheduler.running) - 1)
        if most < 1:
            return {}
        decoding = [
            it for it in scheduler.running if it.num_computed == it.next_logit == len(it.tokens) - 1
        ]
        counts = {}
        for each in decoding:
            plan = each.plan
            left = plan.max_tokens - (len(each.tokens) - len(plan.prompt)) - 1
            if left > 0 and not each.guide and plan.request.beam_width == 1:
                counts[each] = min(most, left)
        failures: dict[Plan, BaseException] = {}
        for proposer in self.proposers:
            if counts := {each: count for each, count in counts.items() if not each.drafts}:
                failures |= self._propose(proposer, counts)
                self.needs_last_token |= proposer.needs_last_token
        if len(decoding) == len(scheduler.running):
            self._timer.start(sum(len(each.drafts) for each in decoding))
        return failures

    def accept(self, sequence: Sequence, accepted: int) -> None:
        """Keep what was computed for this many drafts. Later steps overwrite the rest."""
        sequence.num_computed = sequence.next_logit = sequence.next_logit + accepted
        if proposer := self._proposer_of.pop(sequence, None):
            proposer.learn(sequence, accepted)
        self.proposed += len(sequence.drafts)
        self.accepted += accepted
        sequence.drafts = []

    def _propose(
        self, proposer: Proposer, counts: dict[Sequence, int]
    ) -> dict[Plan, BaseException]:
        # Where the last token is still a placeholder, the proposer guesses that one too.
        unknown = {each: len(each.tokens) - each.num_known for each in counts}
        requests = [
            DraftRequest(
                each, each.tokens[:-1] if unknown[each] else each.tokens, count + unknown[each]
            )
            for each, count in counts.items()
        ]
        try:
            for each, draft in zip(counts, proposer.propose(requests), strict=True):
                each.drafts, self._proposer_of[each] = draft[unknown[each] :], proposer
        except BaseException as error:
            if len(counts) == 1:
                return {each.plan: error for each in counts}
            alone = (self._propose(proposer, {each: count}) for each, count in counts.items())
            return {plan: error for failures in alone for plan, error in failures.items()}
        return {}
