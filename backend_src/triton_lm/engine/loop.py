"""The decoding loop: schedule a batch, submit it, and turn what was sampled into output.

With overlap, `step` leaves its batch running and returns the output of the one before. A sequence
then goes on from a placeholder, which the executor replaces by the token that it has sampled. If
that token turns out to end the sequence, what was computed after it is dropped.
"""

from collections import deque
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from typing import NamedTuple

from ..api.errors import RequestError
from ..api.output import Output
from ..api.settings import Settings
from ..executor.interface import Executor
from ..executor.step import Chunk, StepOutput, placeholder
from ..text.plan import Plan
from ..text.planner import Planner
from .beams import BeamSearch
from .drafts.speculation import Speculation
from .recovery import Recovery, request_error
from .scheduler import Batch, Scheduler
from .sequence import Sequence, first_sequences
from .step_input import build_step_input
from .step_output import SampledRows


class Event(NamedTuple):
    """New output for one sequence, or the error that ended its request."""

    plan: Plan
    sequence_index: int
    output: Output | RequestError


class Engine:
    def __init__(
        self, executor: Executor, planner: Planner, speculation: Speculation, settings: Settings
    ) -> None:
        info = executor.info
        self.executor, self.planner, self._prefix_cache = executor, planner, settings.prefix_cache
        self.scheduler = Scheduler(
            info.cache, info.token_budget, settings.max_sequences, settings.prefix_cache
        )
        self.speculation = speculation
        self._recovery = Recovery(self.scheduler, info.cache.splittable)
        self._overlap = {"on": True, "off": False, "auto": info.asynchronous}[settings.overlap]
        self._sequences: dict[Plan, list[Sequence]] = {}  # those that have not ended
        self._searches: dict[Plan, BeamSearch] = {}
        self._submitted: deque[tuple[Batch, Future[StepOutput]]] = deque()  # oldest first
        self._must_wait = False  # for the submitted step, before another can be scheduled

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._submitted)

    @property
    def plans(self) -> Iterable[Plan]:
        """Those that have not ended."""
        return self._sequences.keys()

    def add(self, plan: Plan, group: Hashable = None) -> None:
        """Plans with the same `group`, such as the rows of a call, are scheduled as one request."""
        self.planner.refit(plan)
        sequences = first_sequences(plan, self.planner.vocabulary, self._prefix_cache, group)
        self._sequences[plan] = sequences
        if plan.request.beam_width > 1:
            self._searches[plan] = BeamSearch(sequences, self.scheduler)
        for sequence in sequences:
            self.scheduler.add(sequence)

    def abort(self, plan: Plan) -> None:
        self._searches.pop(plan, None)
        for sequence in list(self._sequences.get(plan, ())):
            self._end(sequence)

    def step(self) -> list[Event]:
        """Submit one batch, and return one batch's output. Raises only if the engine is broken."""
        if self._must_wait:
            self._must_wait = False
            return self._collect_oldest()
        failures = self.speculation.add_drafts(self.scheduler)
        events = [self._fail(plan, error) for plan, error in failures.items()]
        batch, overlaps = self.scheduler.schedule(), bool(self._submitted)
        for part in self._recovery.split(batch):
            self._submitted.append((part, self._submit(part)))
        may_overlap = self._overlap and not self.speculation.needs_last_token
        while self._submitted:  # collect every step before `batch`, and it too without overlap
            oldest, future = self._submitted[0]
            if oldest is batch and may_overlap and _can_run_ahead(batch, future):
                self._add_placeholders(batch)
                break
            if oldest is batch and overlaps:  # return the previous batch's output first
                self._must_wait = True
                break
            events += self._collect_oldest()
        return events

    def drain(self) -> list[Event]:
        """Wait for the steps that still run, and return their output."""
        self._must_wait = False
        events = []
        while self._submitted:
            events += self._collect_oldest()
        return events

    def _submit(self, batch: Batch) -> Future[StepOutput]:
        try:
            return self.executor.submit(build_step_input(batch))
        except BaseException as error:
            return _failed_future(error)

    def _add_placeholders(self, batch: Batch) -> None:
        """Let the batch's sequences be scheduled again before their tokens are known."""
        last_logit_row = -1
        for sequence, chunk in batch.chunks.items():
            last_logit_row += chunk.num_logits
            if sequence.awaits_token and not sequence.ended:
                if len(sequence.tokens) + 1 < len(sequence.plan.prompt) + sequence.plan.max_tokens:
                    sequence.tokens.append(placeholder(last_logit_row))
                else:  # its last token is on the way, so another sequence can have its place
                    self.scheduler.remove(sequence)

    def _collect_oldest(self) -> list[Event]:
        """Wait for the oldest step, and give each of its sequences what it produced."""
        batch, future = self._submitted[0]
        if error := future.exception():
            culprit = self._recovery.recover(error, [batch for batch, _ in self._submitted])
            self._submitted.clear()
            return [self._fail(culprit, error)] if culprit and culprit in self._sequences else []
        self._submitted.popleft()
        self._recovery.note_success(batch)
        sampled, logit_row = SampledRows(future.result()), 0
        events: list[Event] = []
        for sequence, chunk in batch.chunks.items():
            try:
                if chunk.num_logits and not sequence.ended:
                    events += self._advance(sequence, chunk, sampled, logit_row)
            except BaseException as error:
                events.append(self._fail(sequence.plan, error))
            logit_row += chunk.num_logits
        return events

    def _advance(
        self, sequence: Sequence, chunk: Chunk, sampled: SampledRows, logit_row: int
    ) -> list[Event]:
        """Take a chunk's sampled tokens in order, for as long as each equals the next draft."""
        plan, completion, inputs = sequence.plan, sequence.completion, chunk.token_ids
        request, generated, end = plan.request, 0, chunk.start + len(inputs)
        had_drafts = end > len(plan.prompt) + completion.count
        position = end - chunk.num_logits + 1  # of the token that `logit_row` gives
        while True:
            if logit_row in sampled.not_finite:
                self.scheduler.blocks.unindex(chunk.block_table)
                raise _not_finite(self.executor.info.precision)
            num_top = request.num_top_log_probs
            token = sampled.with_top(logit_row, num_top) if num_top else sampled.tokens[logit_row]
            if position < len(plan.prompt):
                completion.score(token)
            elif plan.max_tokens == 0:
                completion.finish("length")
            elif request.beam_width > 1:
                return self._advance_beam(sequence, sampled, logit_row)
            elif logit_row in sampled.all_banned:
                raise _all_banned()
            else:
                if guide := sequence.guide:
                    sequence.guide = guide.advance(None if token.id in plan.eos_ids else token.id)
                sequence.tokens[position:] = (token.id,)  # in place of any placeholder
                completion.push(token)
                generated += 1
            if position == end or completion.finished or inputs[position - chunk.start] != token.id:
                break
            logit_row, position = logit_row + 1, position + 1
        if had_drafts:
            self.speculation.accept(sequence, generated - 1)
        if completion.finished:
            self._end(sequence)
        elif not generated:
            return []
        return [Event(plan, sequence.index, completion.take())]

    def _advance_beam(self, beam: Sequence, sampled: SampledRows, logit_row: int) -> list[Event]:
        plan = beam.plan
        candidates = sampled.candidates(logit_row, plan.request.num_top_log_probs)
        if (best := self._searches[plan].report(beam, candidates)) is None:
            return []
        if len(best) < plan.request.num_outputs:
            raise _all_banned()
        self.abort(plan)
        return [Event(plan, index, output) for index, output in enumerate(best)]

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        self.scheduler.remove(sequence)
        self._sequences[sequence.plan].remove(sequence)
        if not self._sequences[sequence.plan]:
            del self._sequences[sequence.plan]
        if not self._sequences:
            self.executor.free_states()

    def _fail(self, plan: Plan, error: BaseException) -> Event:
        event = Event(plan, 0, request_error(error, plan))
        self.abort(plan)
        return event


def _failed_future(error: BaseException) -> Future[StepOutput]:
    future: Future[StepOutput] = Future()
    future.set_exception(error)
    return future


def _can_run_ahead(batch: Batch, future: Future[StepOutput]) -> bool:
    """Whether the step after this one can be scheduled without knowing this one's tokens."""
    if future.done() and future.exception():
        return False
    live = [each for each in batch.chunks if not each.ended]
    return bool(live) and not any(
        each.drafts or (each.awaits_token and (each.guide or each.plan.needs_last_token))
        for each in live
    )


def _not_finite(precision: str) -> RequestError:
    problem = f"the model's logits are not finite in {precision}; try a wider precision"
    return RequestError("", problem, "INTERNAL")


def _all_banned() -> RequestError:
    problem = "together with min_tokens, no_repeat_ngram_size and any guide, they leave no token"
    return RequestError("bad_words", problem)
