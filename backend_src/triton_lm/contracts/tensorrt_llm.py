"""TensorRT-LLM's `ensemble`: the native tensors with that system's defaults and ranks."""

from dataclasses import replace
from typing import Any

from ..api.errors import RequestError
from ..api.output import Grid
from ..api.request import UNSHAPED, Sampling
from . import native
from .base import Contract, Decoded, Message, TensorSpec

# The batch axis is written out, because Triton would also add it to the rank-1 `text_output`.
INPUTS = (
    *(t._replace(dims=(-1, *t.dims)) for t in native.INPUTS if t.name != "stop"),
    TensorSpec("request_output_len", "UINT32", (-1, 1)),
    TensorSpec("stop", "BOOL", (-1, 1)),  # stops the earlier request that has the same id
)
OUTPUTS = (
    TensorSpec("text_output", "STRING", (-1,)),
    *(t._replace(dims=(-1, *t.dims)) for t in native.OUTPUTS[1:]),
)


def decode(message: Message) -> Decoded:
    tensors = dict(message.tensors)
    parameters = message.parameters
    if "stop" in tensors and tensors.pop("stop").any():
        return Decoded([], lambda grid: {})
    derived = {}
    if "request_output_len" in tensors:
        if "max_tokens" in tensors:
            raise RequestError("request_output_len", "is another name for max_tokens; send one")
        tensors["max_tokens"] = tensors.pop("request_output_len")
        derived["max_tokens"] = "request_output_len"
    streaming = parameters.get("stream") is True or (
        "stream" in tensors and bool(tensors["stream"].any())
    )
    sampling = parameters.get("do_sample", {*Sampling._fields} & {*tensors, *parameters})
    defaults = {
        **UNSHAPED,
        "temperature": int(bool(sampling)),
        "exclude_input_in_output": streaming,
    }
    decoded = native.decode(replace(message, tensors=tensors), defaults, derived)

    def encode(grid: Grid) -> dict[str, Any]:
        return decoded.encode(grid) | {"text_output": [out.text for row in grid for out in row]}

    return replace(decoded, encode=encode, text_only=True)


CONTRACT = Contract(INPUTS, OUTPUTS, decode, batched=False)
