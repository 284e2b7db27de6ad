"""Finds the LoRAs in --lora-folder by name, and tells their versions apart. No torch."""

import hashlib
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ..api.errors import RequestError, SetupError, brief, first_line
from ..api.loras import FolderLora
from ..api.names import NAME, NAME_RULE
from ..api.settings import Settings, format_size
from .chat_template import read_chat_style
from .configs import ADAPTER_CONFIG, CONFIG_FILES, TEMPLATE_FILE
from .files import native_path

WEIGHTS = "adapter_model.safetensors"
_SMALL_FILES = (*CONFIG_FILES, TEMPLATE_FILE)
_MORE_TEMPLATES = "additional_chat_templates"
_MOST_SMALL_BYTES = 16 << 20
_SETTLE_SECONDS = 0.5  # longer than a program takes between two files of a LoRA


class Subfolder(NamedTuple):
    """One look at a LoRA's files."""

    path: Path
    version: str  # it changes whenever a file is written, replaced, added or removed
    last_change: float  # of any of the files, as time.time() gives it


class _Stamp(NamedTuple):
    name: str
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int  # unlike the other, a copy cannot keep it


class LoraFolder:
    """Any thread may use it. The folder may itself be a link that moves, as git-sync's does."""

    def __init__(self, settings: Settings, model_dir: str) -> None:
        self._path = native_path(os.path.join(model_dir, settings.lora_folder))
        self._has_one_template = bool(settings.chat_template)
        self._latest: dict[str, FolderLora] = {}  # by name
        if not self._path.is_dir():
            raise SetupError(f"lora_folder {settings.lora_folder!r} is not a folder; create it")

    def names(self) -> list[str]:
        """Broken ones too, so that a request for one learns what is wrong."""
        try:
            with os.scandir(self._path) as entries:
                named = [entry for entry in entries if NAME.fullmatch(entry.name)]
        except OSError:
            return []
        return sorted(entry.name for entry in named if os.path.isdir(entry))

    def find(self, name: str) -> FolderLora:
        """The version that is there now."""
        known = self._latest.pop(name, None)
        with self.explained(name):
            subfolder = self.look(name)
            if not known or known.version != subfolder.version:
                known = self.describe(name, subfolder)
        self._latest[name] = known
        return known

    def look(self, name: str) -> Subfolder:
        """Every file that is read later is checked here, and no other is opened."""
        if not NAME.fullmatch(name):
            raise RequestError("lora_name", f"{brief(name)} cannot name a LoRA; use {NAME_RULE}")
        root = Path(os.path.realpath(self._path))
        path = Path(os.path.realpath(root / name))
        if not path.is_dir():
            problem = f"{name!r} is no LoRA of this model; lora_folder has no such subfolder"
            raise RequestError("lora_name", problem)
        if not path.is_relative_to(root):
            raise SetupError("it is a link that leaves lora_folder; copy it there")
        present = set(os.listdir(path))
        for needed in (ADAPTER_CONFIG, WEIGHTS):
            if needed not in present:
                raise SetupError(f"it has no {needed}; save it with PEFT, as safetensors")
        files = [path / file for file in (WEIGHTS, *_SMALL_FILES) if file in present]
        if _MORE_TEMPLATES in present:
            files += sorted(path.glob(f"{_MORE_TEMPLATES}/*.jinja"))
        stamps = [_stamp(file, root) for file in files]
        version = hashlib.sha256(repr([name, *stamps]).encode()).hexdigest()[:32]
        return Subfolder(path, version, max(stamp.ctime_ns for stamp in stamps) / 1e9)

    def look_when_settled(self, name: str) -> Subfolder:
        """A file that has just changed may be the first of several, so it waits for the others."""
        subfolder = self.look(name)
        for _ in range(2):  # other LoRAs wait meanwhile
            age = max(0, time.time() - subfolder.last_change)  # a file server's clock may be ahead
            if age >= _SETTLE_SECONDS:
                return subfolder
            time.sleep(_SETTLE_SECONDS - age)
            earlier = subfolder
            subfolder = self.look(name)
            if subfolder == earlier:
                return subfolder
        raise changed(name)

    def describe(self, name: str, subfolder: Subfolder) -> FolderLora:
        """Call it after any other reading, since it also checks that no file has changed."""
        style = read_chat_style(subfolder.path)
        if self._has_one_template:
            style = style._replace(templates="")
        if self.look(name).version != subfolder.version:
            raise changed(name)
        return FolderLora(name, subfolder.version, style)

    @contextmanager
    def explained(self, name: str) -> Iterator[None]:
        """Inside, any failure is this LoRA's. Its clients are not told where the folder is."""
        try:
            yield
        except RequestError:
            raise
        except Exception as error:
            cause = first_line(error).replace(os.path.realpath(self._path) + "/", "")
            raise RequestError("lora_name", f"cannot use the LoRA {name!r}: {cause}") from None


def open_lora_folder(settings: Settings, model_dir: str) -> LoraFolder | None:
    return LoraFolder(settings, model_dir) if settings.lora_folder else None


def changed(name: str) -> RequestError:
    problem = f"the files of the LoRA {name!r} changed before the request could start; retry"
    return RequestError("lora_name", problem, "UNAVAILABLE")


def _stamp(file: Path, root: Path) -> _Stamp:
    """Links may lead anywhere inside `root`, which covers those of a Kubernetes volume."""
    target = Path(os.path.realpath(file))
    # A snapshot in the hub's cache is all links, to the blobs of its own repository.
    blobs = (parent.with_name("blobs") for parent in root.parents if parent.name == "snapshots")
    if not target.is_relative_to(root) and target.parent not in blobs:
        raise SetupError(f"{file.name} is a link that leaves lora_folder; copy the file there")
    status = target.stat()
    if not stat.S_ISREG(status.st_mode):
        raise SetupError(f"{file.name} is not a regular file")
    if file.name != WEIGHTS and status.st_size > _MOST_SMALL_BYTES:
        raise SetupError(f"{file.name} is over {format_size(_MOST_SMALL_BYTES)}")
    return _Stamp(file.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
