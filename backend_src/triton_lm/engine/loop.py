"""`add`, `abort` and `step`."""

import logging
from collections import Counter
from collections.abc import Hashable
from itertools import groupby
from typing import NamedTuple

import torch

from ..decoding import generation
from ..decoding.beams import BeamSearch
from ..decoding.generation import Generation
from ..decoding.guides import GuideCompiler
from ..decoding.sampler import Result, Sampler
from ..errors import RequestError, describe_crash
from ..output import Output
from ..request import Request
from ..runners.runner import Runner
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import Batch, Chunk
from ..settings import Settings
from ..text.planning import Plan, Planner
from ..transfer import Upload
from .failures import is_fatal, is_out_of_memory, request_error, too_large

log = logging.getLogger("triton_lm")

# Up to this many rows a step waits on memory, so drafts cost little. Beyond it they cost in full.
_DRAFT_ROWS = {"cpu": 9, "cuda": 64}
_CALM_STEPS = 64  # without running out of memory, before a lowered budget is doubled


class Event(NamedTuple):
    """News of one sequence, or the error that ended its whole request."""

    plan: Plan
    sequence: int
    news: Output | RequestError


class Engine:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler[Generation],
        planner: Planner,
        guides: GuideCompiler,
        settings: Settings,
    ) -> None:
        self.runner, self.scheduler, self.planner = runner, scheduler, planner
        self._guides, self._settings = guides, settings
        self._full_budget, self._calm_steps = scheduler.budget, 0
        self._sequences: dict[Plan, list[Generation]] = {}  # the unfinished ones
        self._searches: dict[Plan, BeamSearch] = {}
        # Those of a step that raised. Until each has got past it, every request runs apart.
        self._suspects: set[Generation] = set()
        self.drafts: Counter[str] = Counter()  # proposed, accepted

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def plan(self, request: Request) -> Plan:
        """Tokenize, check and compile. Unlike the other methods, this may run on any thread."""
        plan = self.planner.plan(request)
        if kind := request.guided_decoding_guide_type:
            plan.guide = self._guides.compile(kind, request.guided_decoding_guide)
            plan.eos_ids |= frozenset(self.planner.eos_ids)  # a guide ends through them
        return plan

    def add(self, plan: Plan, group: Hashable = None) -> None:
        """Plans with the same `group`, such as the rows of a call, are scheduled as one request."""
        vocabulary = self.planner.vocabulary
        sequences = generation.start(plan, vocabulary, self._settings.prefix_cache, group)
        self._sequences[plan] = sequences
        if plan.request.beam_width > 1:
            self._searches[plan] = BeamSearch(sequences, self.scheduler)
        for sequence in sequences:
            self.scheduler.add(sequence)

    def abort(self, plan: Plan) -> None:
        self._searches.pop(plan, None)
        for sequence in self._sequences.pop(plan, ()):
            self._suspects.discard(sequence)
            self.scheduler.remove(sequence)

    @torch.inference_mode()
    def step(self) -> list[Event]:
        """One forward. Raises only if the engine itself is broken."""
        events = self._draft()
        batch = self.scheduler.schedule()
        parts = _by_request(batch) if self._suspects else [batch] if batch.chunks else []
        work: list[tuple[Chunk[Generation], list[Result]]] = []
        for index, part in enumerate(parts):
            try:
                work += self._forward(part)
            except BaseException as error:
                # Later chunks may read pages that this part should have filled.
                undone = tuple(chunk for later in parts[index:] for chunk in later.chunks)
                events += self._recover(error, part, Batch(undone, part.copies))
                break
        else:
            self._regrow_budget(batch)
        for chunk, rows in work:
            plan = chunk.sequence.plan
            if rows:
                self._suspects.discard(chunk.sequence)
            try:
                if plan in self._sequences:  # a sibling may have just failed it
                    events += self._advance(chunk, rows)
            except BaseException as error:
                events.append(self._fail(plan, request_error(error, plan)))
        return events

    def _forward(self, batch: Batch[Generation]) -> list[tuple[Chunk[Generation], list[Result]]]:
        upload = Upload(self.runner.loaded.device)
        sampler = Sampler(batch, upload, self.planner.vocab_size)
        results = iter(sampler.run(self.runner.forward(batch, upload)))
        return [(chunk, [next(results) for _ in chunk.logit_positions]) for chunk in batch.chunks]

    def _regrow_budget(self, batch: Batch[Generation]) -> None:
        """A lowered budget grows back only between prefills: another failure would restart them."""
        self._calm_steps += bool(batch.chunks)
        if self._calm_steps >= _CALM_STEPS and all(c.logit_positions for c in batch.chunks):
            self.scheduler.budget = min(self._full_budget, 2 * self.scheduler.budget)
            self._calm_steps = 0

    def _draft(self) -> list[Event]:
        scheduler = self.scheduler
        most, failures = 0, {}
        if scheduler.paged and scheduler.running and not scheduler.waiting:
            rows = _DRAFT_ROWS[self.runner.loaded.device.type] // len(scheduler.running)
            most = min(self._settings.speculative_tokens, rows - 1)
        for each in scheduler.running:
            count = min(most, each.plan.max_tokens - each.completion.count - 1)
            decoding = each.num_computed == each.next_logit == len(each.tokens) - 1
            free = not each.guide and each.plan not in self._searches
            each.drafts = []
            try:
                if count > 0 and decoding and free:
                    each.drafts = each.drafter.propose(each.tokens, count)
            except BaseException as error:
                failures[each.plan] = request_error(error, each.plan)
        return [self._fail(plan, error) for plan, error in failures.items()]

    def _advance(self, chunk: Chunk[Generation], rows: list[Result]) -> list[Event]:
        """Take a chunk's results. The cache keeps only positions whose tokens proved right."""
        sequence = chunk.sequence
        plan, completion, known = sequence.plan, sequence.completion, len(sequence.tokens)
        drafts = sequence.drafts[: max(0, chunk.end - known)]
        sequence.num_computed = min(chunk.end, known)
        for position, row in zip(chunk.logit_positions, rows, strict=True):
            self._check(sequence, row)
            sequence.num_computed = sequence.next_logit = position + 1
            if position + 1 < len(plan.prompt):
                completion.score(row.token)
            elif plan.max_tokens == 0:
                completion.finish("length")
            elif plan in self._searches:
                return self._search(sequence, row)
            else:
                if not row.allowed:
                    raise _nothing_allowed()
                if sequence.guide:
                    sequence.guide.advance(None if row.token.id in plan.eos_ids else row.token.id)
                sequence.tokens.append(row.token.id)
                completion.push(row.token)
                guess = drafts[position + 1 - known :][:1]
                if completion.finished or guess != [row.token.id]:
                    break
        if drafts:
            accepted = len(sequence.tokens) - known - 1
            sequence.drafter.learn(accepted)
            self.drafts.update(proposed=len(drafts), accepted=accepted)
        if completion.finished:
            self.scheduler.remove(sequence)
            self._sequences[plan].remove(sequence)
            if not self._sequences[plan]:
                del self._sequences[plan]
        elif len(sequence.tokens) == known:
            return []
        return [Event(plan, sequence.index, completion.take())]

    def _check(self, sequence: Generation, row: Result) -> None:
        if not row.finite:
            self.scheduler.pool.withdraw(sequence.pages)  # nobody else may start from them
            precision = self.runner.loaded.precision.name
            problem = f"the model's logits are not finite in {precision}; try a wider precision"
            raise RequestError("", problem, "INTERNAL")

    def _search(self, beam: Generation, row: Result) -> list[Event]:
        plan = beam.plan
        best = self._searches[plan].report(beam, row.candidates)
        if best is None:
            return []
        if len(best) < plan.request.num_outputs:
            raise _nothing_allowed()
        self.abort(plan)
        return [Event(plan, index, output) for index, output in enumerate(best)]

    def _recover(
        self, error: BaseException, failed: Batch[Generation], undone: Batch[Generation]
    ) -> list[Event]:
        """After a forward that raised, fail only a request that was alone in it."""
        if is_fatal(error):
            raise error
        self.scheduler.undo(undone)
        if is_out_of_memory(error):
            return self._shrink(failed)
        plan, *others = {chunk.sequence.plan for chunk in failed.chunks}
        if not others:
            return [self._fail(plan, request_error(error, plan))]
        log.warning("a step failed, so its requests will run apart: %s", describe_crash(error))
        self._suspects.update(chunk.sequence for chunk in failed.chunks)
        return []

    def _shrink(self, batch: Batch[Generation]) -> list[Event]:
        """Out of memory: retry with half the tokens, and fail only a step that cannot shrink."""
        scheduler = self.scheduler
        self._calm_steps = 0
        if len(batch.chunks) > 1 or (scheduler.paged and batch.num_tokens > 1):
            scheduler.budget = max(1, min(scheduler.budget, batch.num_tokens) // 2)
            log.warning("out of memory; retrying with %d tokens a step", scheduler.budget)
            return []
        plan = batch.chunks[0].sequence.plan
        scheduler.budget = self._full_budget
        return [self._fail(plan, too_large(plan))]

    def _fail(self, plan: Plan, error: RequestError) -> Event:
        self.abort(plan)
        return Event(plan, 0, error)


def _by_request(batch: Batch[Generation]) -> list[Batch[Generation]]:
    """The batch in parts of one request each, in its order. The first part makes the copies."""
    runs = groupby(batch.chunks, lambda chunk: chunk.sequence.plan)
    return [Batch(tuple(run), () if i else batch.copies) for i, (_, run) in enumerate(runs)]


def _nothing_allowed() -> RequestError:
    return RequestError("bad_words", "together with min_tokens and any guide, they leave no token")
