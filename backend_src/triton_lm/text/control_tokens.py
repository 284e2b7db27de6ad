"""Tells the control tokens that a chat template writes from the same names in a message.

A rendered chat does not show who wrote what. So the messages are rendered a second time, with
marks around every control token's name and around the punctuation that could begin or end one.
A name that is whole and unmarked in that text can only be the template's. Marks can change what a
template does, so that text only locates the template's tokens and never becomes the prompt.

transformers' `sanitize_control_tokens` is not enough. It misses a name that is in a key or that
the template joins from pieces, it tokenizes once more for every name, and it changes the ids of
ordinary chats whose template cuts an earlier answer at </think>.
"""

import copy
import re
import secrets
from collections import Counter
from collections.abc import Collection
from itertools import groupby
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

from .tags import TAG, Placeholders, map_strings

Part = str | int  # text, or the id of a control token that the template wrote


class Marks(NamedTuple):
    open: str
    close: str


class ControlTokens:
    """Every special token or tag, and the added tokens in `template_text` that are markup."""

    def __init__(self, tokenizer: Any, template_text: str, prompted_text: str) -> None:
        """`prompted_text` has the markup of tools that we write in the template's stead."""
        self._tags_of_template = set(TAG.findall(template_text))
        template_text += prompted_text
        self._tokenizer = tokenizer
        special = set(tokenizer.all_special_ids)
        declared = getattr(tokenizer, "chat_control_tokens", None) or ()
        self._ids: dict[str, int] = {
            token.content: i
            for i, token in tokenizer.added_tokens_decoder.items()
            if token.special
            or i in special
            or token.content in declared
            or TAG.fullmatch(token.content)
            or (token.content in template_text and _is_markup(token.content))
        }
        self._names = {i: name for name, i in self._ids.items()}
        # A tag that is no token has the same ids whoever wrote it, so a user's is spelled with
        # one token for each character. Until then, a negative id stands for it.
        plain_tags = sorted(set(TAG.findall(template_text)) - self._ids.keys())
        self._spelled_ids = {tag: -number for number, tag in enumerate(plain_tags, 1)}
        self._spelled_names = {i: tag for tag, i in self._spelled_ids.items()}
        any_name = _alternatives(self._ids) or "(?!)"
        ends = {char for name in self._ids for char in (name[0], name[-1])}
        punctuation = re.escape("".join(char for char in ends if re.match(r"[^\w\s]", char)))
        self._name = re.compile(f"({any_name})")
        to_mark = f"{any_name}|{TAG.pattern}"
        self._to_mark = re.compile(f"{to_mark}|[{punctuation}]" if punctuation else to_mark)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        aliased_ids = [*self._names, *self._spelled_names]
        self._aliased = None if backend is None else _AliasedTokenizer(backend, aliased_ids)

    def tags(self, is_prompted: bool) -> list[str]:
        """The tags that mean something in a chat. Ours do only where we write them."""
        plain = [tag for tag in self._spelled_ids if is_prompted or tag in self._tags_of_template]
        return [*filter(TAG.fullmatch, self._ids), *plain]

    def mark(self, given: dict[str, Any], marks: Marks) -> Any:
        """A copy of a message, or of another of the template's inputs, with marks in its strings.

        Names stay whole, so that a template can still cut an answer at one. A tag that
        `Placeholders` has not hidden is meant as a tag.
        """

        def mark_match(match: re.Match[str]) -> str:
            found = match[0]
            return found if TAG.fullmatch(found) else marks.open + found + marks.close

        return map_strings(given, lambda text: self._to_mark.sub(mark_match, text))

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

    def surplus(self, ids: list[int], parts: list[Part]) -> str | None:
        """The name of a control token in `ids` that the template's own do not account for."""
        written = iter(parts)
        found = [token for token in ids if token in self._names]
        if all(token in written for token in found):
            return None
        extra = Counter(found) - Counter(part for part in parts if isinstance(part, int))
        return self._names[next(iter(extra), found[0])]

    def align(self, rendered: str, parts: list[Part]) -> list[Part] | None:
        """The true text, cut at the template's tokens. None if `parts` does not show where.

        Marks keep a template from stripping white space, so positions do not count it.
        """
        written: Counter[tuple[int, Part]] = Counter()
        texts = []
        position = 0
        for part in parts:
            if isinstance(part, int):
                written[position, part] += 1
            texts.append(_without_space(part if isinstance(part, str) else self._names[part]))
            position += len(texts[-1])
        if "".join(texts) != _without_space(rendered):
            return None
        aligned: list[Part] = []
        position = 0
        for piece in self._name.split(rendered):
            if piece in self._ids and written[position, self._ids[piece]]:
                written[position, self._ids[piece]] -= 1
                aligned.append(self._ids[piece])
            else:
                aligned.append(piece)
            position += len(_without_space(piece))
        return None if written.total() else aligned

    def encode(self, parts: list[Part], placeholders: Placeholders) -> list[int]:
        """Ids in which text is never a control token, and a hidden tag never the template's."""
        parts = [piece for part in parts for piece in self._revealed(part, placeholders)]
        if self._aliased:
            encoded = self._aliased.encode(parts)
        else:
            encoded = []
            for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
                items = list(run)
                tokens = self._as_text("".join(map(str, items))) if is_text else map(int, items)
                encoded += [(token, is_text) for token in tokens]
        ids = []
        unknown = self._tokenizer.unk_token_id
        for token, is_text in encoded:
            if token in self._spelled_names:
                ids += self._spell(self._spelled_names[token])
            elif is_text and token in self._names and token != unknown:
                # A Unigram vocabulary has the name as an ordinary piece too.
                ids += self._spell(self._names[token])
            else:
                ids.append(token)
        return ids

    def _revealed(self, part: Part, placeholders: Placeholders) -> list[Part]:
        if isinstance(part, int):
            return [part]
        pieces = placeholders.split(part)
        return [self._spelled_ids.get(text, text) if is_tag else text for text, is_tag in pieces]

    def _spell(self, name: str) -> list[int]:
        return [token for char in name for token in self._as_text(char)]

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
        self._twin.normalizer = backend.normalizer
        self._twin.pre_tokenizer = backend.pre_tokenizer
        secret = secrets.token_hex(16)
        self._aliases = {i: f"<{secret}{i}>" for i in control_ids}
        added = backend.get_added_tokens_decoder()
        tokens = {i: copy.copy(token) for i, token in added.items()}
        for i, alias in self._aliases.items():
            strips = {"lstrip": added[i].lstrip, "rstrip": added[i].rstrip} if i in added else {}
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


def _without_space(text: str) -> str:
    return "".join(text.split())


def _is_markup(name: str) -> bool:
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
