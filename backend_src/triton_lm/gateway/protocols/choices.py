"""Writes our outputs as the choices of OpenAI's completions and chat completions."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from ...api.output import UNCOUNTED, Output, Token, ToolCall, Update
from ...api.rules import json_object
from ...contracts.translation import Ask, require_neutral
from ...text.vocabulary import split_utf8
from ..errors import Refusal
from .base import Json, Part, Reply


class StreamOptions(Part):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    """With `include_usage`, every chunk has the usage so far."""
    include_obfuscation: bool | None = None
    """Has no effect: chunks are never padded."""

    @classmethod
    def prepare(cls, given: Any) -> Any:
        """They may come as JSON text, and one that we do not know may be there if it is off."""
        options = dict(json_object("", given))
        require_neutral(options, dict.fromkeys(options.keys() - cls.model_fields.keys(), False))
        return super().prepare(options)


def _token_text(output: Output, token: int) -> str:
    """Part of a character is spelled out, as OpenAI does, so that no two tokens look alike."""
    if (piece := output.pieces.get(token)) is None:  # a graph gives only ids. The form is vLLM's
        return f"token_id:{token}"
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class _TextOffsets:
    """Follows one completion's text across the chunks of a stream."""

    def __init__(self, offset: int) -> None:
        self._offset = offset
        self._partial = b""

    def log_probs(self, output: Output, echo: bool) -> dict[str, Any]:
        prompt = output.prompt if echo else []
        tokens = prompt + output.tokens
        offsets = []
        for index, token in enumerate(tokens if output.pieces else ()):
            offsets.append(self._offset)
            text, self._partial = split_utf8(self._partial + output.pieces[token.id])
            if index < len(prompt):  # an echo lacks an added BOS, and SentencePiece's first space
                shown = (text, text.removeprefix(" "), "")
                text = next(form for form in shown if output.text.startswith(form, self._offset))
            self._offset += len(text)
        scored = tokens[bool(prompt) :]
        unscored = [None] if prompt else []  # nothing comes before a prompt's first token
        return {
            "tokens": [_token_text(output, token.id) for token in tokens],
            "token_logprobs": [*unscored, *(token.log_prob for token in scored)],
            "top_logprobs": [*unscored, *(_alternatives(token, output) for token in scored)],
            "text_offset": offsets,
        }


def _alternatives(token: Token, output: Output) -> dict[str, float]:
    """The top tokens and the chosen one. Of two with the same text, the likelier stays."""
    by_text: dict[str, float] = {}
    for token_id, log_prob in (*token.top, (token.id, token.log_prob)):
        by_text.setdefault(_token_text(output, token_id), log_prob)
    return by_text


def _chat_log_probs(output: Output) -> dict[str, Any]:
    def entry(token: int, log_prob: float) -> dict[str, Any]:
        piece = list(output.pieces[token]) if output.pieces else None
        return {"token": _token_text(output, token), "logprob": log_prob, "bytes": piece}

    return {
        "content": [
            entry(token.id, token.log_prob) | {"top_logprobs": [entry(*pair) for pair in token.top]}
            for token in output.tokens
        ]
    }


class _Choices(Reply):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, ask: Ask, model: str, options: StreamOptions) -> None:
        self._request = ask.requests[0]  # the rows differ only in their prompts
        self._options = options
        self._head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "object": self.chunk_kind if self._request.stream else self.whole_kind,
            "created": int(time.time()),
            "model": model,
        }
        self._generated = 0
        self._reasoned = 0
        self._cached = 0

    def whole(self, update: Update) -> Json:
        return {**self._head, "choices": self._changed(update), "usage": self._usage(update)}

    def chunks(self, update: Update) -> Iterator[Json]:
        choices = self._changed(update)
        usage = {}
        if self._options.include_usage:
            usage = {"usage": self._usage(update) if self._options.continuous_usage_stats else None}
        for choice in choices:
            yield {**self._head, "choices": [choice], **usage}
        if update.final and usage:
            yield {**self._head, "choices": [], "usage": self._usage(update)}

    def last_event(self, failure: Refusal | None) -> str:
        return super().last_event(failure) + "data: [DONE]\n\n"

    @abstractmethod
    def _content(self, index: int, output: Output) -> Json: ...

    def _changed(self, update: Update) -> list[Json]:
        outputs = [output for row in update.grid for output in row]
        self._generated += sum(len(output.tokens) for output in outputs)
        self._reasoned += sum(output.num_reasoning_tokens for output in outputs)
        self._cached += sum(row[0].num_cached_tokens for row in update.grid)
        return [
            {"index": index, "finish_reason": output.finish_reason or None, "logprobs": None}
            | self._content(index, output)
            for index, output in enumerate(outputs)
            if output.text
            or output.tokens
            or output.prompt
            or output.finish_reason
            or output.reasoning
            or output.call_parts
        ]

    def _usage(self, update: Update) -> Json | None:
        if any(row[0].num_input_tokens == UNCOUNTED for row in update.grid):
            return None
        prompt = sum(row[0].num_input_tokens for row in update.grid)
        generated = self._generated
        usage: Json = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
        if self._reasoned:
            usage["completion_tokens_details"] = {"reasoning_tokens": self._reasoned}
        return usage


class CompletionReply(_Choices):
    id_prefix = "cmpl-"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, ask: Ask, model: str, options: StreamOptions) -> None:
        super().__init__(ask, model, options)
        # As at OpenAI, offsets count from the start of the prompt whether or not it is echoed.
        self._offsets = [
            _TextOffsets(len(request.text_input or "") if request.exclude_input_in_output else 0)
            for request in ask.requests
            for _ in range(request.num_outputs)
        ]

    def _content(self, index: int, output: Output) -> Json:
        if not self._request.describe_tokens:
            return {"text": output.text}
        log_probs = self._offsets[index].log_probs(output, self._request.return_prompt_log_probs)
        return {"text": output.text, "logprobs": log_probs}


class ChatReply(_Choices):
    id_prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, ask: Ask, model: str, options: StreamOptions) -> None:
        super().__init__(ask, model, options)
        # For each choice, the numbers of its calls by their ids.
        self._calls: list[dict[str, int]] = [{} for _ in range(self._request.num_outputs)]
        self._opened = not self._request.stream

    def _changed(self, update: Update) -> list[Json]:
        """A stream's choices open with the role alone, as OpenAI's do.

        OpenAI's SDK counts twice any logprobs in a choice's first chunk.
        """
        opened = self._opened
        self._opened = True
        delta = {"role": "assistant", "content": ""}
        return [
            {"index": index, "finish_reason": None, "logprobs": None, "delta": delta}
            for index in range(0 if opened else self._request.num_outputs)
        ] + super()._changed(update)

    def _content(self, index: int, output: Output) -> Json:
        scores = {"logprobs": _chat_log_probs(output)} if self._request.describe_tokens else {}
        message: Json = {"content": output.text}
        if output.reasoning:
            message["reasoning_content"] = output.reasoning
        if not self._request.stream:
            if calls := [call.as_openai() for call in output.tool_calls]:
                message |= {"content": output.text or None, "tool_calls": calls}
            return scores | {"message": {"role": "assistant", **message}}
        if output.call_parts:
            message["tool_calls"] = [self._call_delta(index, part) for part in output.call_parts]
        return scores | {"delta": message}

    def _call_delta(self, index: int, part: ToolCall) -> Json:
        """Only a call's first delta has its id and name, because clients join all that they get."""
        numbers = self._calls[index]
        if part.id in numbers:
            return {"index": numbers[part.id], "function": {"arguments": part.arguments}}
        numbers[part.id] = len(numbers)
        return {"index": numbers[part.id], **part.as_openai()}
