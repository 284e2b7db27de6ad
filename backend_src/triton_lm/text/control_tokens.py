"""Tells the control tokens that a chat template writes from the same names in a message.

A rendered chat does not show who wrote what. So the messages are rendered a second time, with
marks around every control token's name and around the punctuation that could begin or end one.
A name that is whole and unmarked in that text can only be the template's.

transformers' `sanitize_control_tokens` is not enough. It misses a name that is in a key or that
the template joins from pieces, it tokenizes once more for every name, and it changes the ids of
ordinary chats whose template cuts an earlier answer at </think>.
"""

import copy
import re
import secrets
from collections.abc import Collection
from itertools import groupby
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

Part = str | int  # text, or the id of a control token that the template wrote


def random_digits() -> str:
    """A string that no message holds, and that survives filters such as `tojson` and `upper`."""
    return str(10**15 + secrets.randbelow(10**15))


class Marks(NamedTuple):
    open: str
    close: str


class ControlTokens:
    """Every special token, and the other added tokens that appear in `template_text`."""

    def __init__(self, tokenizer: Any, template_text: str) -> None:
        self._tokenizer = tokenizer
        special = set(tokenizer.all_special_ids)
        declared = getattr(tokenizer, "chat_control_tokens", None) or ()
        self._ids: dict[str, int] = {
            token.content: i
            for i, token in tokenizer.added_tokens_decoder.items()
            if token.special
            or i in special
            or token.content in declared
            or (token.content in template_text and _looks_like_markup(token.content))
        }
        self._names = {i: name for name, i in self._ids.items()}
        any_name = _alternatives(self._ids) or "(?!)"
        ends = {char for name in self._ids for char in (name[0], name[-1])}
        punctuation = re.escape("".join(char for char in ends if re.match(r"[^\w\s]", char)))
        self._name = re.compile(f"({any_name})")
        self._to_mark = re.compile(f"{any_name}|[{punctuation}]" if punctuation else any_name)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._aliased = None if backend is None else _AliasedTokenizer(backend, self._names)

    def mark(self, value: Any, marks: Marks) -> Any:
        """A copy of a JSON value with marks in its strings.

        Names stay whole, so that a template can still split an answer at </think>.
        """
        if isinstance(value, str):
            return self._to_mark.sub(lambda match: marks.open + match[0] + marks.close, value)
        if isinstance(value, dict):
            return {self.mark(key, marks): self.mark(item, marks) for key, item in value.items()}
        return [self.mark(item, marks) for item in value] if isinstance(value, list) else value

    def split(self, rendered: str, marks: Marks) -> list[Part]:
        """The parts of a chat that was rendered from marked messages, without the marks."""
        parts: list[Part] = []
        for stretch in rendered.split(marks.close):
            pieces = stretch.split(marks.open)
            # A template that cuts a message can leave a mark without its partner.
            marked = pieces.pop() if pieces[1:] and self._to_mark.fullmatch(pieces[-1]) else ""
            for piece in pieces:
                for i, found in enumerate(self._name.split(piece)):
                    parts.append(self._ids[found] if i % 2 else found)
            parts.append(marked)
        return parts

    def all_from_template(self, ids: list[int], parts: list[Part]) -> bool:
        """Whether the template's control tokens account for all those in `ids`, in their order."""
        written = iter(parts)
        return all(token in written for token in ids if token in self._names)

    def encode(self, parts: list[Part]) -> list[int]:
        """Ids in which text is never a control token."""
        if self._aliased:
            encoded = self._aliased.encode(parts)
        else:
            encoded = []
            for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
                items = list(run)
                tokens = self._as_text("".join(map(str, items))) if is_text else map(int, items)
                encoded += [(token, is_text) for token in tokens]
        ids, unknown = [], self._tokenizer.unk_token_id
        for token, is_text in encoded:
            if is_text and token in self._names and token != unknown:
                # A Unigram vocabulary has the name as an ordinary piece too.
                ids += [each for char in self._names[token] for each in self._as_text(char)]
            else:
                ids.append(token)
        return ids

    def _as_text(self, text: str) -> list[int]:
        if self._aliased:
            return self._aliased.pieces(text)
        # Only a tokenizer written in Python gets here. In a Rust one, this option is shared state.
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return list(self._tokenizer.encode(text, **options))


class _AliasedTokenizer:
    """A tokenizer's twin that knows the control tokens only by secret names.

    Encoding the text between control tokens piece by piece would give each piece the space that
    SentencePiece puts at the start of a text. The twin shares the vocabulary, so it is small.
    """

    def __init__(self, backend: Any, control_ids: Collection[int]) -> None:
        self._twin: Any = Tokenizer(backend.model)
        self._twin.normalizer, self._twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        secret = secrets.token_hex(16)
        self._aliases = {i: f"<{secret}{i}>" for i in control_ids}
        added = backend.get_added_tokens_decoder()
        tokens = {i: copy.copy(token) for i, token in added.items()}
        for i, alias in self._aliases.items():
            strips = {"lstrip": added[i].lstrip, "rstrip": added[i].rstrip}
            tokens[i] = AddedToken(alias, normalized=False, **strips)
        self._twin.add_tokens(list(tokens.values()))
        # The twin numbers its added tokens anew. Each maps to its true id and whether it is text.
        self._meanings = {
            self._twin.token_to_id(token.content): (i, i not in self._aliases)
            for i, token in tokens.items()
        }

    def encode(self, parts: list[Part]) -> list[tuple[int, bool]]:
        """Each id, and whether it came from text."""
        text = "".join(part if isinstance(part, str) else self._aliases[part] for part in parts)
        # Unlike `encode`, this lets other threads run.
        (encoding,) = self._twin.encode_batch_fast([text], add_special_tokens=False)
        return [self._meanings.get(token, (token, True)) for token in encoding.ids]

    def pieces(self, text: str) -> list[int]:
        return [token.id for token in self._twin.model.tokenize(text)]


def _looks_like_markup(name: str) -> bool:
    """Added tokens also include words and runs of spaces, which any template may contain."""
    return bool(re.search(r"\w", name) and re.search(r"[^\w\s\u2581]", name))


def _alternatives(names: Collection[str]) -> str:
    """A pattern for the longest of the names. It is a trie, so that their number costs nothing."""
    branches = [
        re.escape(first) + _alternatives([name[1:] for name in group])
        for first, group in groupby(sorted(filter(None, names)), key=lambda name: name[0])
    ]
    if not branches or (len(branches) == 1 and "" not in names):
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'?' if '' in names else ''}"
