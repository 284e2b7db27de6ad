"""Turns the engine's token ids into text, and finds the stops in it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from ..api.errors import RequestError, as_request_error
from ..api.output import Update
from ..engine.request import EngineOutput, SequenceOutput
from ..text.completion import Completion
from ..text.vocabulary import Vocabulary
from .input_processor import ProcessedRequest
from .stats import Stats


@dataclass(eq=False)
class Generation:
    """What the rows of one call have produced so far."""

    arrival: float
    is_stream: bool
    notify: Callable[["Generation"], None]  # called when there is news to take
    rows: dict[int, list[Completion]] = field(default_factory=dict)  # by request id
    num_unfinished: int = 0
    has_news: bool = False
    error: RequestError | None = None

    def announce(self) -> None:
        self.has_news = True
        self.notify(self)

    def take(self) -> Update:
        """What is new since the last time. One row's error ends them all."""
        self.has_news = False
        if self.error:
            raise self.error
        grid = [[completion.take() for completion in row] for row in self.rows.values()]
        return Update(grid, final=not self.num_unfinished)


@dataclass
class _OpenSequence:
    generation: Generation
    completion: Completion
    last_token_time: float | None = None


class OutputProcessor:
    def __init__(self, vocabulary: Vocabulary, abort: Callable[[int, int | None], None]) -> None:
        """`abort` tells the engine to end a request's sequence, or with None all of them."""
        self.stats = Stats()
        self._vocabulary = vocabulary
        self._abort = abort
        self._open: dict[int, dict[int, _OpenSequence]] = {}  # by request id, and then by index

    def add(
        self, rows: list[ProcessedRequest], arrival: float, notify: Callable[[Generation], None]
    ) -> Generation:
        generation = Generation(arrival, rows[0].request.stream, notify)
        for row in rows:
            count = row.engine.num_outputs
            completions = [Completion(row.text, self._vocabulary) for _ in range(count)]
            generation.rows[row.engine.id] = completions
            generation.num_unfinished += count
            self.stats.values["prompt_tokens"] += row.text.num_input_tokens
        for request_id, completions in generation.rows.items():
            sequences = (_OpenSequence(generation, completion) for completion in completions)
            self._open[request_id] = dict(enumerate(sequences))
        return generation

    def remove(self, generation: Generation) -> None:
        """Stop whatever is left of its work."""
        for request_id in generation.rows:
            if self._open.pop(request_id, None):
                self._abort(request_id, None)

    def process(self, step: EngineOutput, now: float) -> None:
        """`now` is when the step ended."""
        num_tokens = 0
        gaps: defaultdict[float, int] = defaultdict(int)  # most sequences have the same one
        for output in step.sequences:
            sequence = self._open.get(output.request_id, _NONE_OPEN).get(output.index)
            if sequence is None:  # the engine had not yet heard of its stop or cancellation
                continue
            try:
                count = self._extend(sequence, output)
            except BaseException as error:  # a panic in a library written in Rust is no Exception
                self._fail(sequence.generation, as_request_error(error))
                continue
            num_tokens += count
            if not count:  # its prompt was only scored
                continue
            if sequence.last_token_time is None:
                self.stats.latencies["first_token"].append(now - sequence.generation.arrival)
            else:
                gaps[(now - sequence.last_token_time) / count] += 1
            sequence.last_token_time = now
        self.stats.values["generated_tokens"] += num_tokens
        for seconds, count in gaps.items():
            self.stats.inter_token.observe(seconds, count)
        for request_id, request_error in step.errors.items():
            for sequence in list(self._open.get(request_id, _NONE_OPEN).values()):
                self._fail(sequence.generation, request_error)

    def _extend(self, sequence: _OpenSequence, output: SequenceOutput) -> int:
        """Returns how many of the tokens count, which those past a stop do not."""
        completion = sequence.completion
        generation = sequence.generation
        if output.prompt is not None:
            completion.score(output.prompt)
        if output.num_cached_tokens:
            completion.add_cached(output.num_cached_tokens)
        if completion.states:
            completion.states.add(output.hidden_states)
        count = completion.extend(output.tokens)
        if completion.finished or output.finish_reason:
            self._finish(sequence, output)
        if generation.is_stream and not generation.has_news:
            generation.announce()
        return count

    def _finish(self, sequence: _OpenSequence, output: SequenceOutput) -> None:
        if not sequence.completion.finished:
            sequence.completion.finish(output.finish_reason)
        if not output.finish_reason:  # it has met a stop in its text
            self._abort(output.request_id, output.index)
        del self._open[output.request_id][output.index]
        sequence.generation.num_unfinished -= 1
        if not sequence.generation.num_unfinished:
            sequence.generation.announce()

    def _fail(self, generation: Generation, error: RequestError) -> None:
        generation.error = error
        self.remove(generation)
        generation.announce()


_NONE_OPEN: dict[int, _OpenSequence] = {}
