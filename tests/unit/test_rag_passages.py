"""examples/rag reads text files as people save them, or names the file."""

import runpy

import pytest

from tests.support.tiny import ROOT

FILE = ROOT / "examples/rag/models/retrieve/1/passages.py"
read_passages = runpy.run_path(str(FILE))["read_passages"]
TEXT = "Café\n\nIt opens\nat nine.\n"


@pytest.mark.parametrize("text", [TEXT, f"\ufeff{TEXT}", TEXT.replace("\n", "\r\n")])
def test_only_the_text_counts(tmp_path, text):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/CAFE.TXT").write_bytes(text.encode())
    (tmp_path / "empty.md").touch()
    (tmp_path / "._cafe.txt").write_bytes(b"\0\5")
    assert read_passages(tmp_path) == ["Café\nIt opens at nine."]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_refused_by_name(tmp_path, encoding):
    (tmp_path / "cafe.txt").write_text(TEXT, encoding)
    with pytest.raises(ValueError, match=r"cafe\.txt' is not UTF-8"):
        read_passages(tmp_path)


def test_another_kind_of_file_is_skipped_by_name(tmp_path, capsys):
    (tmp_path / "menu.pdf").write_bytes(b"%PDF")
    with pytest.raises(ValueError, match="is not a folder with text"):
        read_passages(tmp_path)
    assert "menu.pdf" in capsys.readouterr().err


def test_a_long_paragraph_loses_no_word(tmp_path):
    words = [f"word{number}" for number in range(500)]
    (tmp_path / "long.txt").write_text(" ".join(words))
    passages = read_passages(tmp_path)
    assert " ".join(passages).split() == words
    assert max(map(len, passages)) <= 600
