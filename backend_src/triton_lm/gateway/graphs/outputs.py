"""Reads a graph's responses as our outputs."""

import codecs
import json
from collections import defaultdict
from typing import Any

from numpy.typing import NDArray

from ...api.errors import RequestError, first_line
from ...api.output import UNCOUNTED, Output, Token, ToolCall
from ...api.request import Request
from ...contracts.base import Arrays
from ..signature import Signature

_Utf8 = codecs.getincrementaldecoder("utf-8")


class Answer:
    """The answer to one prompt. Each response has what is new since the last, as ours do."""

    def __init__(self, graph: Signature, request: Request) -> None:
        self._request = request
        self._num_input_tokens = UNCOUNTED
        self._has_counted_output = False
        self._finish_reasons = ["stop"] * request.num_outputs
        # By output and sequence. A chunk may end inside a character.
        self._decoders: dict[tuple[str, int], Any] = defaultdict(lambda: _Utf8("replace"))
        # Naming an output asks for it, so those that cost something are named only when needed.
        wanted = {"text_output", "finish_reason", "num_input_tokens", "num_output_tokens"}
        if request.describe_tokens:
            wanted |= {"output_ids", "output_log_probs"}
        if request.num_top_log_probs:
            wanted |= {"top_ids", "top_log_probs"}
        if request.tools:
            wanted |= {"tool_calls", "reasoning_content"}
        if request.return_reasoning:
            wanted.add("reasoning_content")
        self.output_names = sorted(wanted & graph.outputs)

    @property
    def num_input_tokens(self) -> int:
        """Usage needs both counts."""
        return self._num_input_tokens if self._has_counted_output else UNCOUNTED

    def read(self, response: Arrays) -> list[Output]:
        tensors = {name: array for name, array in response.items() if array.size}
        try:
            if "num_input_tokens" in tensors:
                self._num_input_tokens = int(tensors["num_input_tokens"].flat[0])
            self._has_counted_output |= "num_output_tokens" in tensors
            return [self._sequence(tensors, i) for i in range(self._request.num_outputs)]
        except (LookupError, TypeError, ValueError) as error:
            problem = f"the model's outputs are not in the native form: {first_line(error)}"
            raise RequestError("", problem, "INTERNAL") from None

    def blank(self) -> list[Output]:
        return [Output(UNCOUNTED) for _ in self._finish_reasons]

    def ending(self) -> list[Output]:
        """The reasons wait until now, since a graph may go on after one of its steps has ended."""
        return [Output(UNCOUNTED, finish_reason=reason) for reason in self._finish_reasons]

    def _sequence(self, tensors: Arrays, index: int) -> Output:
        def text(name: str) -> str:
            data = tensors[name].flat[index] if name in tensors else b""
            return str(self._decoders[name, index].decode(data))

        calls = tuple(map(_tool_call, json.loads(text("tool_calls") or "[]")))
        if reason := text("finish_reason") or ("tool_calls" if calls else ""):
            self._finish_reasons[index] = reason
        return Output(
            UNCOUNTED,
            text=text("text_output"),
            tokens=self._tokens(tensors, index),
            reasoning=text("reasoning_content"),
            tool_calls=calls,
            call_parts=calls if self._request.stream else (),
        )

    def _tokens(self, tensors: Arrays, index: int) -> list[Token]:
        counts = tensors.get("num_output_tokens")
        count = None if counts is None else int(counts.flat[index])
        if "output_ids" not in tensors:
            return [Token(-1)] * (count or 0)  # only their number is read

        def own(name: str, rank: int) -> Any:
            return _of_sequence(tensors[name], index, rank)[:count].tolist()

        ids = own("output_ids", 1)
        tops: list[tuple[tuple[int, float], ...]] = [()] * len(ids)
        if self._request.num_top_log_probs:
            rows = zip(own("top_ids", 2), own("top_log_probs", 2), strict=True)
            tops = [tuple(pair for pair in zip(*row, strict=True) if pair[0] >= 0) for row in rows]
        tokens = map(Token, ids, own("output_log_probs", 1), tops)
        return [token for token in tokens if token.id >= 0]  # -1 is padding


def _of_sequence(array: NDArray[Any], index: int, rank: int) -> Any:
    """One sequence's part, which has this rank, with or without a batch axis before it."""
    return array.reshape(-1, *array.shape[-rank:])[index]


def _tool_call(call: dict[str, Any]) -> ToolCall:
    function = call["function"]
    json.loads(function["arguments"])  # a reply relies on their being JSON
    return ToolCall(call["id"], function["name"], function["arguments"])
