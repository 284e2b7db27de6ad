"""The bytes that each token adds to a text.

Decoding token by token on bytes costs the same at any length, and never splits a character.
"""

import codecs
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

# Byte-level BPE writes printable bytes as themselves, and the others as U+0100 onward.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}
_CHAR_OF = {byte: char for char, byte in _BYTE_OF.items()}
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def split_utf8(data: bytes) -> tuple[str, bytes]:
    """The whole characters in `data`, and the bytes of an unfinished last one."""
    text, used = codecs.utf_8_decode(data, "replace", False)
    return text, data[used:]


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._size = max(tokenizer.get_vocab().values()) + 1
        added = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special_ids = frozenset(added | set(tokenizer.all_special_ids))
        self.special_by_text = {tokenizer.convert_ids_to_tokens(i): i for i in self.special_ids}
        self.special_names = {i: name for name, i in self.special_by_text.items()}
        self._pieces: dict[int, bytes] = {}
        # The tokens seen so far that are not special and whose bytes are whole characters.
        self.texts: dict[int, str] = {}
        # Tokenizers trim spaces at a text's edge, so a token is decoded beside this neighbour.
        # Most mark where a word starts; a few mark where it ends, and need it on the right.
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)
        names = tokenizer.convert_ids_to_tokens(tokenizer.encode("a zqxjk"))
        self._marks_ends = any(name.endswith(("</w>", "@@")) for name in names)

    def piece(self, token: int) -> bytes:
        """The token's bytes in the middle of a text. A special token gives its name."""
        if token not in self._pieces:
            piece = self._pieces[token] = self._find_piece(token)
            if token not in self.special_ids:
                with suppress(UnicodeDecodeError):
                    self.texts[token] = piece.decode()
        return self._pieces[token]

    def opening_piece(self, token: int) -> bytes:
        """The token's bytes at the start of a text, where SentencePiece drops one space."""
        piece = self.piece(token)
        trimmed = piece.startswith(b" ") and self.decode([token]) == piece[1:].decode(
            errors="replace"
        )
        return piece[1:] if trimmed else piece

    def join(self, tokens: Iterable[int]) -> bytes:
        """The bytes of a whole text, without its special tokens."""
        plain = [token for token in tokens if token not in self.special_ids]
        return b"".join([*map(self.opening_piece, plain[:1]), *map(self.piece, plain[1:])])

    def spell(self, data: bytes) -> list[int]:
        """Tokens that add exactly these few bytes in the middle of a text, or none if none do."""
        tokenizer = self._tokenizer
        text = data.decode(errors="ignore")
        for tokens in (
            tokenizer.encode(text, add_special_tokens=False),
            tokenizer.encode(f"\n{text}", add_special_tokens=False),  # SentencePiece adds no space
            tokenizer.convert_tokens_to_ids([_CHAR_OF[byte] for byte in data]),  # a cut character
        ):
            for tail in (tokens[start:] for start in range(len(tokens))):
                if None not in tail and b"".join(map(self.piece, tail)) == data:
                    return list(tail)
        return []

    def decode(self, tokens: list[int]) -> str:
        """A whole text, with the names of its special tokens."""
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _find_piece(self, token: int) -> bytes:
        # Embedding tables are often padded beyond the tokenizer.
        name = self._tokenizer.convert_ids_to_tokens(token) if token < self._size else None
        if name is None or token in self.special_ids:
            return (name or "").encode()
        anchor = self.decode(self._anchor)
        if self._marks_ends:
            return self.decode([token, *self._anchor]).removesuffix(anchor).encode()
        piece = self.decode([*self._anchor, token]).removeprefix(anchor)
        if byte := BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1]) if piece != name else name.encode()
        if "\ufffd" in piece and set(name) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[char] for char in name)
        if not piece and len(name) == 1 and ord(name) < 0x100:
            return bytes([ord(name)])  # ByT5 drops a lone byte that is part of a character
        return piece.encode()
