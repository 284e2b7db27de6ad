"""What passes between a model's stub and its engine's process.

They share a socket pair, which no other process can reach, so the messages can be pickles. The
stub sends Load, and then EngineRequests, Aborts and at most one TextTools. The engine sends
ExecutorInfo once it has loaded, and then a Report for each step. Logs may come at any time. A
RequestError is the last message of an engine that could not load, or cannot go on.

A pooling model's call sends its EngineRequests or Aborts as one list, which is much quicker.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import msgpack

from ..api.loras import LoraUse
from ..api.settings import Settings
from .request import EngineOutput, SequenceOutput

HEARTBEAT_SECONDS = 0.25  # an idle engine reports this often

_decode_sequences = msgpack.Decoder(list[SequenceOutput]).decode


class Load(NamedTuple):
    settings: Settings
    model_dir: str
    model_name: str
    in_triton: bool = True  # if so, the engine ends when the stub's parent does


class Abort(NamedTuple):
    request_id: int
    output_index: int | None


class Log(NamedTuple):
    level: int
    text: str


class Resizing:
    """The next Report may take a minute longer than a step."""


@dataclass
class Report:
    output: EngineOutput
    time: float  # on the monotonic clock, which processes share
    context: int
    stats: dict[str, float]  # by the names of the metrics
    loras: LoraUse = field(default_factory=LoraUse)

    def __getstate__(self) -> dict[str, Any]:
        """msgspec writes and reads a step's hundreds of tokens ten times faster than pickle."""
        sequences = msgpack.encode(self.output.sequences)
        return vars(self) | {"output": (sequences, self.output.errors, self.output.phases)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        sequences, *rest = state["output"]
        vars(self).update(state, output=EngineOutput(_decode_sequences(sequences), *rest))
