"""Cuts a folder of text files into passages."""

import re
import sys
import textwrap
from pathlib import Path

SUFFIXES = (".txt", ".md")
MAX_CHARACTERS = 600  # of a passage. The embedder reads 256 tokens


def read_passages(folder: Path) -> list[str]:
    passages = []
    for file in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if is_hidden or file.is_dir():
            continue
        if file.suffix.lower() in SUFFIXES:
            passages += split(read_text(file))
        else:
            print(f"skipping {str(file)!r}, which is not a .txt or .md file", file=sys.stderr)
    if not passages:
        raise ValueError(f"{str(folder)!r} is not a folder with text in .txt or .md files")
    return passages


def read_text(file: Path) -> str:
    problem = f"{str(file)!r} is not UTF-8 text; save it as UTF-8, or remove it"
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeError:
        raise ValueError(problem) from None
    if "\0" in text:  # binary, or UTF-16
        raise ValueError(problem)
    return text


def split(text: str) -> list[str]:
    """A long paragraph is cut between words, and short ones share a passage."""
    passages: list[str] = []
    for paragraph in re.split(r"\n\s*\n", text):
        for piece in textwrap.wrap(" ".join(paragraph.split()), MAX_CHARACTERS):
            if passages and len(passages[-1]) + len(piece) < MAX_CHARACTERS:
                passages[-1] += f"\n{piece}"
            else:
                passages.append(piece)
    return passages
