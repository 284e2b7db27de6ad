"""Decides which sequences get drafts and how long these may be, and asks the proposers."""

from ..request import EngineRequest
from ..scheduler import Scheduler
from ..sequence import Sequence
from .policy import StepTimer
from .proposer import DraftRequest, Proposer

Failures = dict[EngineRequest, BaseException]


class Speculation:
    def __init__(
        self, proposers: list[Proposer], timer: StepTimer, max_drafts: int, cheap_tokens: int
    ) -> None:
        """A proposer is asked only about the sequences for which those before it had no draft."""
        self.proposers = proposers
        self.needs_last_token = False  # whether the engine must not run ahead of the latest step
        self.proposed = 0
        self.accepted = 0
        self._timer = timer
        self._max_drafts = max_drafts
        self._cheap_tokens = cheap_tokens
        self._proposer_of: dict[Sequence, Proposer] = {}  # for the drafts of the latest step

    def add_drafts(self, scheduler: Scheduler) -> Failures:
        """Fill the room that the next step has to spare. Returns the requests that raised."""
        running = scheduler.running
        self._timer.stop(len(running))
        self._proposer_of = {}
        self.needs_last_token = False
        if not running or scheduler.waiting:
            return {}
        most = min(self._max_drafts, self._cheap_tokens // len(running) - 1)
        if most < 1:
            return {}
        decoding = list(filter(_is_decoding, running))
        counts = {sequence: min(most, _room_for_drafts(sequence)) for sequence in decoding}
        failures: Failures = {}
        for proposer in self.proposers:
            counts = {seq: count for seq, count in counts.items() if count > 0 and not seq.drafts}
            if counts:
                failures |= self._propose(proposer, counts)
                self.needs_last_token |= proposer.needs_last_token
        if len(decoding) == len(running):
            self._timer.start(sum(len(sequence.drafts) for sequence in decoding))
        return failures

    def accept(self, sequence: Sequence, accepted: int) -> None:
        """Keep what was computed for this many drafts. Later steps overwrite the rest."""
        sequence.next_logit += accepted
        sequence.num_computed = sequence.next_logit
        if proposer := self._proposer_of.pop(sequence, None):
            proposer.learn(sequence, accepted)
        self.proposed += len(sequence.drafts)
        self.accepted += accepted
        sequence.drafts = []

    def _propose(self, proposer: Proposer, counts: dict[Sequence, int]) -> Failures:
        requests = []
        for sequence, count in counts.items():
            if sequence.num_known == len(sequence.tokens):
                requests.append(DraftRequest(sequence, sequence.tokens, count))
            else:  # the last token is still a placeholder, so the proposer guesses that one too
                requests.append(DraftRequest(sequence, sequence.tokens[:-1], count + 1))
        try:
            for sequence, draft in zip(counts, proposer.propose(requests), strict=True):
                sequence.drafts = draft[len(sequence.tokens) - sequence.num_known :]
                sequence.cut_drafts_to_guide()
                self._proposer_of[sequence] = proposer
        except BaseException as error:
            if len(counts) == 1:
                return {sequence.request: error for sequence in counts}
            failures: Failures = {}
            for sequence, count in counts.items():
                failures |= self._propose(proposer, {sequence: count})
            return failures
        return {}


def _is_decoding(sequence: Sequence) -> bool:
    return sequence.num_computed == sequence.next_logit == len(sequence.tokens) - 1


def _room_for_drafts(sequence: Sequence) -> int:
    request = sequence.request
    if sequence.is_healing or request.beams:
        return 0
    return len(request.prompt) + request.max_tokens - len(sequence.tokens) - 1
