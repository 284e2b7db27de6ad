"""/tokenize and /detokenize. Each takes and gives the names of both llama.cpp and vLLM."""

from typing import ClassVar

from ...api.errors import RequestError
from ...api.output import Update
from ...contracts.translation import Ask, build
from .base import Body, Json, List, Reply


class _Stateless(Body, Reply):
    """Its reply is never a stream, so the body itself can write it."""

    takes_any_model: ClassVar[bool] = True

    def reply(self, ask: Ask, model: str) -> Reply:
        return self


class TokenizeBody(_Stateless):
    lacking: ClassVar[Json] = {"parse_special": True}

    content: str | None = None
    """llama.cpp's name for the text. It gets special tokens only with `add_special`."""
    add_special: bool = False
    with_pieces: bool = False
    prompt: str | None = None
    """vLLM's name for the text. It gets special tokens unless `add_special_tokens` is false."""
    add_special_tokens: bool = True
    return_token_strs: bool = False
    messages: List[Json] | None = None
    tools: List[Json] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def ask(self) -> Ask:
        row = self.given("content", "prompt", "messages")
        if len(row) != 1:
            raise RequestError("prompt", "send exactly one of content, prompt and messages")
        row |= self.given("add_special", "add_special_tokens") or {
            "add_special_tokens": self.content is None
        }
        row |= self.same_named()
        row |= {"tokenize_only": True, "describe_tokens": self.with_pieces | self.return_token_strs}
        names = {"content": "text_input", "prompt": "text_input"}
        return build([row], names | {"add_special": "add_special_tokens"})

    def whole(self, update: Update) -> Json:
        ((output,),) = update.grid
        ids = [token.id for token in output.prompt]
        reply: Json = {"tokens": ids, "count": len(ids), "max_model_len": output.context}
        if self.with_pieces:
            reply["tokens"] = [{"id": i, "piece": _piece(output.pieces[i])} for i in ids]
        if self.return_token_strs:
            reply["token_strs"] = [output.pieces[i].decode(errors="replace") for i in ids]
        return reply


def _piece(data: bytes) -> str | list[int]:
    """llama.cpp gives part of a character as a list of bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


class DetokenizeBody(_Stateless):
    tokens: List[int]

    def ask(self) -> Ask:
        return build([{"tokens": self.tokens, "tokenize_only": True}], {"tokens": "input_ids"})

    def whole(self, update: Update) -> Json:
        ((output,),) = update.grid
        return {"content": output.text, "prompt": output.text}
