"""How flags and config.pbtxt name the LoRAs that requests can choose from."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from .errors import SetupError, brief
from .names import NAME, NAME_RULE

PREFIX = "lora."  # each LoRA is one parameter, such as lora.sql


class Lora(NamedTuple):
    name: str
    source: str  # a hub id or a folder
    revision: str = ""

    @classmethod
    def parse(cls, name: str, value: str) -> "Lora":
        """`value` is a folder or a hub id, and a hub id may end in @REVISION."""
        if not NAME.fullmatch(name):
            raise SetupError(f"{brief(name)} cannot name a LoRA; use {NAME_RULE}")
        if not value:
            raise SetupError(f"the LoRA {name!r} has no folder or hub id; give NAME=PATH_OR_HUB_ID")
        if value.startswith(("/", ".", "~")):
            return cls(name, value)
        source, _, revision = value.strip().partition("@")
        return cls(name, source, revision)

    @property
    def value(self) -> str:
        return f"{self.source}@{self.revision}" if self.revision else self.source


class LoraUse(NamedTuple):
    """The LoRAs that an engine's requests use now, by name and sorted."""

    running: tuple[str, ...] = ()
    waiting: tuple[str, ...] = ()  # a name may be in both
    slots: int = 0  # how many LoRAs the engine can hold at once


Templates = str | dict[str, str]  # one chat template, or several by name


class ChatStyle(NamedTuple):
    """How a LoRA was taught to chat. What is empty is as in its base."""

    templates: Templates = ""
    eos_token: str = ""


class FolderLora(NamedTuple):
    """One version of a LoRA in lora_folder."""

    name: str
    version: str  # no other name or state of the files has the same
    style: ChatStyle


class ReadLora(NamedTuple):
    """The same with its weights, which have been checked and wait on the host for a slot."""

    lora: FolderLora
    factors: dict[str, Any]  # by layer


def lora_names(parameters: Iterable[str]) -> list[str]:
    """The LoRAs that a model's parameters name."""
    return sorted(key.removeprefix(PREFIX) for key in parameters if key.startswith(PREFIX))
