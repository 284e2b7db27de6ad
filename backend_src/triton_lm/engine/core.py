"""The decoding loop: schedule a batch, submit it, and give each sequence what was sampled.

With overlap, `step` leaves its batch running and returns the output of the one before. A sequence
then goes on from a placeholder, which the executor replaces by the token that it has sampled. If
that token turns out to end the sequence, what was computed after it is dropped.
"""

import time
from collections import deque
from typing import NamedTuple

from ..api.errors import RequestError
from ..api.loras import LoraUse
from ..api.settings import Settings
from ..executor.interface import Executor, Pending
from ..executor.step import Chunk, placeholder
from .batch import Batch
from .beams import BeamSearch
from .cache.manager import CacheManager
from .drafts.speculation import Speculation
from .images import ImageQueue
from .input_batch import InputBatch
from .loras import LoraQueue
from .recovery import Recovery, request_error
from .request import EngineOutput, EngineRequest, Phase, SequenceOutput
from .sampled import SampledRows, hand_out_states, take_states
from .scheduler import Scheduler
from .sequence import Sequence, first_sequences


class _Step(NamedTuple):
    batch: Batch
    wait: Pending | BaseException  # the error, if the step could not start


class EngineCore:
    def __init__(self, executor: Executor, speculation: Speculation, settings: Settings) -> None:
        info = executor.info
        self.executor = executor
        self.speculation = speculation
        self.settings = settings
        self.scheduler = Scheduler(self.empty_cache(), info.token_budget)
        self.context = info.context  # new requests must fit this many tokens
        self.sequences: dict[int, list[Sequence]] = {}  # those that have not ended, by request
        self.images = ImageQueue(executor, settings.prefix_cache)
        self.loras = LoraQueue(executor.lora_slots() if settings.lora_folder else None)
        self._searches: dict[int, BeamSearch] = {}  # by request
        self._input_batch = InputBatch(settings.max_sequences)
        self._recovery = Recovery(self.scheduler)
        self._overlaps = {"on": True, "off": False, "auto": info.asynchronous}[settings.overlap]
        self._in_flight: deque[_Step] = deque()  # oldest first
        self._must_wait = False  # for the step in flight, before another can be scheduled
        self._output = EngineOutput()  # since it was last returned

    @property
    def busy(self) -> bool:
        return bool(self.sequences or self._in_flight)

    def lora_use(self) -> LoraUse:
        slots = len(self.settings.lora) + self.loras.num_slots
        if not slots:
            return LoraUse()
        running: set[str] = set()
        waiting: set[str] = set()
        for sequences in self.sequences.values():
            if name := sequences[0].request.lora_name:
                is_running = any(sequence.slot is not None for sequence in sequences)
                (running if is_running else waiting).add(name)
        return LoraUse(tuple(sorted(running)), tuple(sorted(waiting)), slots)

    def empty_cache(self) -> CacheManager:
        config = self.executor.info.cache
        return CacheManager(config, self.settings.max_sequences, self.settings.prefix_cache)

    def add(self, request: EngineRequest) -> None:
        request.fit_to(self.context)
        sequences = first_sequences(request, self.settings.prefix_cache)
        self.sequences[request.id] = sequences
        if request.beams:
            self._searches[request.id] = BeamSearch(request.beams, sequences, self.scheduler)
        if request.folder_lora:
            self.loras.add(request, request.folder_lora)
        else:
            self._start(request)

    def abort(self, request_id: int, index: int | None = None) -> None:
        """End a request, or only one of its outputs. It may have ended already."""
        self._searches.pop(request_id, None)  # it has no output before its end, so this is all
        for sequence in list(self.sequences.get(request_id, ())):
            if index in (None, sequence.index):
                self._end(sequence)

    def step(self) -> EngineOutput:
        """Submit one batch, and return one batch's output. Raises only if the engine is broken."""
        if self._must_wait:
            self.drain()
        else:
            self._load_loras()
            self._encode_images()
            self._advance()
        output = self._output
        self._output = EngineOutput()
        return output

    def drain(self) -> None:
        """Wait for the steps in flight. The next `step` returns their output."""
        self._must_wait = False
        while self._in_flight:
            self._collect_oldest()

    def _load_loras(self) -> None:
        if not self.loras:
            return
        in_flight = {chunk.lora for step in self._in_flight for chunk in step.batch.chunks.values()}
        is_idle = len(self.loras) == len(self.sequences) and not self._in_flight
        for request, version in self.loras.advance(in_flight, is_idle):
            # Cached blocks and images belong to a version, in whichever slot it lies.
            for sequence in self.sequences[request.id]:
                sequence.salt = b"v%b:%b" % (version.encode(), sequence.salt)
            self._start(request)
        for request, error in self.loras.take_failed():
            self._fail(request, error)

    def _start(self, request: EngineRequest) -> None:
        if request.images:
            self.images.add(request, self.sequences[request.id][0].salt)
        else:
            self._enqueue(request)

    def _enqueue(self, request: EngineRequest) -> None:
        for sequence in self.sequences[request.id]:
            self.scheduler.add(sequence)

    def _encode_images(self) -> None:
        if self.images:
            try:
                self.images.advance(
                    has_steps=bool(self.scheduler.running or self.scheduler.waiting)
                )
            except BaseException as error:
                self._fail(self.images.current, error)
        for request in self.images.take_done():
            try:
                request.fit_images_to(self.executor.info.cache)
                self._enqueue(request)
            except RequestError as error:
                self._fail(request, error)

    def _advance(self) -> None:
        for request, error in self.speculation.add_drafts(self.scheduler).items():
            self._fail(request, error)
        had_step_in_flight = bool(self._in_flight)
        batch = self.scheduler.schedule()
        for sequence in batch.started:
            self._note(sequence, "prefill")
        for part in self._recovery.split(batch):
            self._in_flight.append(_Step(part, self._submit(part)))
        while self._in_flight and self._in_flight[0].batch is not batch:
            self._collect_oldest()
        if not self._in_flight:
            return
        if self._can_run_ahead(self._in_flight[0]):
            self._add_placeholders(batch)
        elif had_step_in_flight:  # whose output must not wait for this one
            self._must_wait = True
        else:
            self._collect_oldest()

    def _submit(self, batch: Batch) -> Pending | BaseException:
        try:
            return self.executor.submit(self._input_batch.build(batch))
        except BaseException as error:
            return error

    def _can_run_ahead(self, step: _Step) -> bool:
        """Whether the next step can be scheduled without knowing this one's tokens."""
        if not self._overlaps or self.speculation.needs_last_token:
            return False
        if isinstance(step.wait, BaseException):
            return False
        live = [sequence for sequence in step.batch.chunks if not sequence.ended]
        return bool(live) and not any(map(_needs_last_token, live))

    def _add_placeholders(self, batch: Batch) -> None:
        """Let the batch's sequences be scheduled again before their tokens are known."""
        last_row = -1
        for sequence, chunk in batch.chunks.items():
            last_row += chunk.num_logits
            if sequence.ended or not sequence.awaits_token:
                continue
            if sequence.num_generated + 1 < sequence.request.max_tokens:
                sequence.tokens.append(placeholder(last_row))
            else:  # its last token is on the way, so another sequence can have its place
                self.scheduler.remove(sequence)

    def _collect_oldest(self) -> None:
        """Wait for the oldest step, and give each of its sequences what it produced."""
        batch, wait = self._in_flight[0]
        try:
            if isinstance(wait, BaseException):
                raise wait
            output = wait()
        except BaseException as failure:
            culprit = self._recovery.recover(failure, [step.batch for step in self._in_flight])
            self._in_flight.clear()
            if culprit and culprit.id in self.sequences:
                self._fail(culprit, failure)
            return
        self._in_flight.popleft()
        self._recovery.note_success(batch)
        if output.hidden_states is not None:
            hand_out_states(batch, output.hidden_states)
        sampled = SampledRows(output)
        first_row = 0
        for sequence, chunk in batch.chunks.items():
            try:
                if chunk.num_logits and not sequence.ended:
                    self._update(sequence, chunk, sampled, first_row)
            except BaseException as error:
                self.scheduler.cache.forget(sequence)  # its blocks may hold NaNs
                self._fail(sequence.request, error)
            first_row += chunk.num_logits

    def _update(self, sequence: Sequence, chunk: Chunk, sampled: SampledRows, row: int) -> None:
        """Take a chunk's logit rows: any inside the prompt, the next token, and any drafts'."""
        request = sequence.request
        end_row = row + chunk.num_logits
        if sequence.scored_prompt is not None:
            while row < end_row and len(sequence.scored_prompt) < len(request.prompt) - 1:
                sequence.scored_prompt.append(sampled.token(row, request))
                row += 1
            if row == end_row:
                return
        is_first = not sequence.num_generated
        if is_first and request.max_tokens:
            self._note(sequence, "decode")
        if request.beams:
            self._update_search(sequence, sampled, row)
            return
        has_drafts = end_row - row > 1
        tokens = []
        finish_reason = "" if request.max_tokens else "length"
        while not finish_reason:
            token = sampled.token(row, request)
            tokens.append(token)
            finish_reason = sequence.append(token.id)
            row += 1
            # The next row was computed from a draft, and holds only if that is this token.
            if row == end_row or chunk.token_ids[row - end_row] != token.id:
                break
        if has_drafts:
            self.speculation.accept(sequence, len(tokens) - 1)
        prompt = sequence.scored_prompt
        sequence.scored_prompt = None
        output = SequenceOutput(request.id, sequence.index, tokens, finish_reason, prompt)
        if sequence.hidden_states:
            output.hidden_states = take_states(sequence)
        if is_first:
            output.num_cached_tokens = sequence.num_cached or 0
        self._output.sequences.append(output)
        if finish_reason:
            self._end(sequence)

    def _update_search(self, beam: Sequence, sampled: SampledRows, row: int) -> None:
        request = beam.request
        best = self._searches[request.id].report(beam, sampled.candidates(row, request))
        if best:
            for output in best:
                output.num_cached_tokens = beam.num_cached or 0  # which all beams inherit
            self._output.sequences += best
            self.abort(request.id)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        self.scheduler.remove(sequence)
        siblings = self.sequences[sequence.request.id]
        siblings.remove(sequence)
        if not siblings:
            del self.sequences[sequence.request.id]
            self.images.remove(sequence.request.id)
            self._note(sequence, "end")
            self.loras.remove(sequence.request.id)
        if not self.sequences:
            self.executor.free_states()

    def _note(self, sequence: Sequence, phase: Phase) -> None:
        self._output.phases.append((sequence.request.id, phase, time.monotonic()))

    def _fail(self, request: EngineRequest, error: BaseException) -> None:
        self._output.errors[request.id] = request_error(error, request, self.executor.info)
        self.abort(request.id)


def _needs_last_token(sequence: Sequence) -> bool:
    """Whether the host must see what this step samples for it before it can go on."""
    request = sequence.request
    looks_back = request.rules is not None and request.rules.lookback > 0
    depends_on_token = sequence.guide or request.beams or looks_back
    return bool(sequence.drafts or (depends_on_token and sequence.awaits_token))
