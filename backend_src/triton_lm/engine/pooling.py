"""The loop of a model that pools. Each sequence is computed whole, in one step, and then ends."""

from ..executor.interface import Pending
from ..executor.step import Chunk, ForwardInput, SamplingInput, StepInput
from .batch import Batch
from .core import EngineCore
from .request import SequenceOutput
from .sampled import SampledRows
from .sequence import Sequence


class PoolingCore(EngineCore):
    def _submit(self, batch: Batch) -> Pending | BaseException:
        requests = [sequence.request for sequence in batch.chunks]
        self._send_to_back(requests[0].call_id)
        pooled = [request.pooled for request in requests if request.pooled]
        try:
            forward = ForwardInput.of(batch.chunks.values())
            return self.executor.submit(StepInput(forward, SamplingInput(), pooled=pooled))
        except BaseException as error:
            return error

    def _send_to_back(self, call_id: int) -> None:
        """Calls take turns at starting a step, since the first prompt may fill all of it."""
        waiting = self.scheduler.waiting
        in_turn = sorted(waiting, key=lambda sequence: sequence.request.call_id == call_id)
        waiting.clear()
        waiting.extend(in_turn)

    def _update(self, sequence: Sequence, chunk: Chunk, sampled: SampledRows, row: int) -> None:
        output = SequenceOutput(sequence.request.id, 0, [], "stop", vector=sampled.pooled(row))
        self._output.sequences.append(output)
        self._end(sequence)
