"""A damaged file is named, and never replaces a good stamp."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.hub import COMMIT, hub
from tests.support.loras import save_lora
from tests.support.server import build
from tests.support.tiny import ROOT, tiny_model
from tests.unit.test_checkpoint import bundle_from, run_against
from tests.unit.test_restamp import refusal
from triton_lm.api.errors import SetupError
from triton_lm.api.settings import Settings
from triton_lm.cli.integrity import require_intact

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
DAMAGES = {
    "is cut short": lambda content: content[:-3],
    "is cut short or damaged": lambda content: b"<html>404</html>",
    "is empty": lambda content: b"",
    "is a Git LFS pointer": lambda content: POINTER,
}


@pytest.fixture
def checkpoint(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "sources/tiny"))


@pytest.fixture
def repository(tiny, tmp_path):
    build(tmp_path / "out/repository", tiny, "--bundle", "--no-streaming")
    return tmp_path / "out/repository"


def as_shards(checkpoint):
    (checkpoint / "model.safetensors").unlink()
    tiny_model("llama").save_pretrained(checkpoint, max_shard_size="200KB")
    return max(checkpoint.glob("model-*.safetensors"))


def as_torch_file(checkpoint, **options):
    weights = load_file(checkpoint / "model.safetensors")
    weights |= {"narrow": torch.zeros(3).half(), "mask": torch.zeros(5).bool()}
    (checkpoint / "model.safetensors").unlink()
    torch.save(weights, checkpoint / "pytorch_model.bin", **options)
    return checkpoint / "pytorch_model.bin"


def as_vocabulary(checkpoint):
    model = json.loads((checkpoint / "tokenizer.json").read_text())["model"]
    (checkpoint / "tokenizer.json").unlink()
    (checkpoint / "merges.txt").write_text("\n".join(map(" ".join, model["merges"])))
    (checkpoint / "vocab.json").write_text(json.dumps(model["vocab"]))
    return checkpoint / "vocab.json"


FORMS = {
    "safetensors": lambda checkpoint: checkpoint / "model.safetensors",
    "shard": as_shards,
    "zip": as_torch_file,
    "pickles": lambda checkpoint: as_torch_file(checkpoint, _use_new_zipfile_serialization=False),
    "tokenizer": lambda checkpoint: checkpoint / "tokenizer.json",
    "vocabulary": as_vocabulary,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_file_is_named_and_changes_nothing(checkpoint, repository, capsys, form):
    file = FORMS[form](checkpoint)
    require_intact(Settings(checkpoint=str(checkpoint)))
    content = file.read_bytes()
    for problem, damage in DAMAGES.items():
        file.write_bytes(damage(content))
        for flags in ([], ["--bundle"]):
            assert f"{str(file)!r} {problem}" in refusal(capsys, repository, checkpoint, *flags)


@pytest.mark.parametrize("flag", ["--adapter=", "--lora=a=", "--draft-model="])
def test_so_is_one_of_an_adapter_or_a_draft(tiny, checkpoint, repository, tmp_path, capsys, flag):
    folder = checkpoint if "draft" in flag else Path(save_lora(tiny, tmp_path / "a").source)
    (file,) = folder.glob("*.safetensors")
    os.truncate(file, file.stat().st_size - 1)
    assert f"{str(file)!r} is cut short" in refusal(capsys, repository, tiny, f"{flag}{folder}")


def test_an_index_must_list_every_shard(checkpoint, repository, capsys):
    last, index = as_shards(checkpoint), checkpoint / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"]
    kept = {name: shard for name, shard in places.items() if shard != last.name}
    index.write_text(json.dumps({"weight_map": kept}))
    count = len(set(places.values()))
    expected = f"{str(index)!r} lists {count - 1} of {count} shards"
    assert expected in refusal(capsys, repository, checkpoint)


def test_a_missing_tokenizer_file_is_named(checkpoint, repository, capsys):
    vocabulary = as_vocabulary(checkpoint)
    (checkpoint / "merges.txt").unlink()
    assert "merges.txt' is missing" in refusal(capsys, repository, checkpoint)
    vocabulary.unlink()
    assert "has no tokenizer files" in refusal(capsys, repository, checkpoint)
    (checkpoint / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<un")  # SentencePiece's first bytes
    assert "tokenizer.model' is cut short" in refusal(capsys, repository, checkpoint)


def test_a_file_that_no_load_reads_may_be_damaged(checkpoint, repository):
    for name in ("pytorch_model.bin", "tokenizer.model", "trainer_state.json"):
        (checkpoint / name).write_bytes(POINTER)
    build(repository, checkpoint, "--bundle")


def test_a_pickle_runs_nothing(checkpoint, tmp_path):
    as_torch_file(checkpoint).write_bytes(b"cos\nmkdir\n(V%b\ntR." % bytes(tmp_path / "made"))
    with pytest.raises(SetupError, match="cut short or damaged"):
        require_intact(Settings(checkpoint=str(checkpoint)))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "scheduler.py"])
def test_a_copy_that_is_cut_short_changes_nothing(tiny, repository, capsys, monkeypatch, name):
    def lossy(source, target, copy=shutil.copyfile):
        copy(source, target)
        if Path(target).name == name:
            os.truncate(target, 10)

    monkeypatch.setattr(shutil, "copyfile", lossy)
    assert f"{name}' has 10 of its" in refusal(capsys, repository, tiny, "--bundle")


def test_a_damaged_file_in_the_hubs_cache_is_named(checkpoint, tmp_path):
    os.truncate(checkpoint / "model.safetensors", 1000)
    script = f"runpy.run_path({str(ROOT / 'build.py')!r}, run_name='__main__')"
    with hub(checkpoint) as server:
        results = [
            bundle_from(server, tmp_path),
            run_against(server, tmp_path, script, "some/model"),  # it is cached by now
        ]
    for result in results:
        assert f"{COMMIT}/model.safetensors' is cut short" in result.stderr
    assert not (tmp_path / "model_repository").exists()
