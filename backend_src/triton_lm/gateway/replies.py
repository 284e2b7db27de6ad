"""Writes our outputs as OpenAI response bodies."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

from ..api.output import Output, Token, Update
from ..text.completion import split_utf8
from .requests import Ask


def _token_text(piece: bytes) -> str:
    """Part of a character is spelled out, as OpenAI does, so that no two tokens look alike."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class _Choice:
    """One choice across the chunks of a stream."""

    def __init__(self, offset: int) -> None:
        self._offset, self._partial = offset, b""

    def completion_log_probs(self, output: Output, echo: bool) -> dict[str, Any]:
        prompt = output.prompt if echo else []
        tokens = prompt + output.tokens
        offsets = []
        for index, token in enumerate(tokens):
            offsets.append(self._offset)
            text, self._partial = split_utf8(self._partial + output.pieces[token.id])
            if index < len(prompt):  # an echo lacks an added BOS, and SentencePiece's first space
                shown = (text, text.removeprefix(" "), "")
                text = next(each for each in shown if output.text.startswith(each, self._offset))
            self._offset += len(text)
        scored = tokens[bool(prompt) :]
        unscored = [None] if prompt else []  # nothing comes before a prompt's first token
        return {
            "tokens": [_token_text(output.pieces[token.id]) for token in tokens],
            "token_logprobs": [*unscored, *(token.log_prob for token in scored)],
            "top_logprobs": [*unscored, *(_alternatives(token, output) for token in scored)],
            "text_offset": offsets,
        }


def _alternatives(token: Token, output: Output) -> dict[str, float]:
    """The top tokens and the chosen one. Of two with the same text, the likelier stays."""
    by_text: dict[str, float] = {}
    for each, log_prob in (*token.top, (token.id, token.log_prob)):
        by_text.setdefault(_token_text(output.pieces[each]), log_prob)
    return by_text


def _chat_log_probs(output: Output) -> dict[str, Any]:
    def entry(token: int, log_prob: float) -> dict[str, Any]:
        piece = output.pieces[token]
        return {"token": _token_text(piece), "logprob": log_prob, "bytes": list(piece)}

    return {
        "content": [
            entry(token.id, token.log_prob) | {"top_logprobs": [entry(*pair) for pair in token.top]}
            for token in output.tokens
        ]
    }


class Reply:
    def __init__(self, ask: Ask, model: str) -> None:
        self._ask, self._streaming = ask, ask.requests[0].stream
        chat_kind = "chat.completion.chunk" if self._streaming else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if ask.chat else "cmpl-") + secrets.token_hex(12),
            "object": chat_kind if ask.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        # As at OpenAI, offsets count from the start of the prompt whether or not it is echoed.
        self._choices = [
            _Choice(len(request.text_input or "") if request.exclude_input_in_output else 0)
            for request in ask.requests
            for _ in range(request.num_outputs)
        ]
        self._generated = 0
        self._opened = False

    def whole(self, update: Update) -> dict[str, Any]:
        return {
            **self._head,
            "choices": self._changed_choices(update),
            "usage": self._usage(update),
        }

    def chunks(self, update: Update) -> Iterator[dict[str, Any]]:
        usage = {"usage": None} if self._ask.include_usage else {}
        for choice in self._openings() + self._changed_choices(update):
            yield {**self._head, "choices": [choice], **usage}
        if update.final and usage:
            yield {**self._head, "choices": [], "usage": self._usage(update)}

    def _openings(self) -> list[dict[str, Any]]:
        """A chat's choices open with the role alone, as OpenAI's do.

        OpenAI's SDK counts twice any logprobs in a choice's first chunk.
        """
        opened, self._opened = self._opened, True
        delta = {"role": "assistant", "content": ""}
        return [
            {"index": index, "finish_reason": None, "logprobs": None, "delta": delta}
            for index in range(len(self._choices) if self._ask.chat and not opened else 0)
        ]

    def _usage(self, update: Update) -> dict[str, int]:
        prompt, generated = sum(row[0].num_input_tokens for row in update.grid), self._generated
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
        }

    def _changed_choices(self, update: Update) -> list[dict[str, Any]]:
        outputs = [output for row in update.grid for output in row]
        self._generated += sum(len(output.tokens) for output in outputs)
        return [
            self._choice(index, output)
            for index, output in enumerate(outputs)
            if output.text or output.tokens or output.prompt or output.finish_reason
        ]

    def _choice(self, index: int, output: Output) -> dict[str, Any]:
        state, request = self._choices[index], self._ask.requests[0]
        choice: dict[str, Any] = {
            "index": index,
            "finish_reason": output.finish_reason or None,
            "logprobs": None,
        }
        if not self._ask.chat:
            if request.describe_tokens:
                choice["logprobs"] = state.completion_log_probs(
                    output, request.return_prompt_log_probs
                )
            return choice | {"text": output.text}
        if request.describe_tokens:
            choice["logprobs"] = _chat_log_probs(output)
        if self._streaming:
            return choice | {"delta": {"content": output.text}}
        return choice | {"message": {"role": "assistant", "content": output.text}}
