"""Keeps a flag that is given twice from being overridden silently."""

import argparse
import os
from typing import Any

from ..api.errors import SetupError
from ..api.loras import Lora
from .notes import note


class Once(argparse.Action):
    """Stores a value, and refuses a second one that differs."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        given = vars(namespace).setdefault("given", {})
        if given.get(self.dest, values) != values:
            self.repeated(str(given[self.dest]), str(values))
        given[self.dest] = values
        setattr(namespace, self.dest, values)

    def repeated(self, first: str, second: str) -> None:
        flag = self.option_strings[0]
        raise SetupError(f"{flag} was given twice, as {first!r} and {second!r}; give it once")


class LastWins(Once):
    """For flags that `make serve` and the image's entry point give before the user's own."""

    def repeated(self, first: str, second: str) -> None:
        note(f"{self.option_strings[0]} {second} replaces the earlier {first}")


class AddLora(argparse.Action):
    """Collects each NAME=SOURCE, and refuses a name that is given two sources."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        name, equals, value = values.partition("=")
        if not equals:
            raise SetupError(f"--lora must be NAME=PATH_OR_HUB_ID, got {values!r}")
        value = os.path.abspath(value) if os.path.isdir(value) else value  # it may hold an @
        loras = {lora.name: lora for lora in getattr(namespace, self.dest) or ()}
        new = Lora.parse(name, value)
        first = loras.setdefault(name, new)
        if first != new:
            raise SetupError(
                f"--lora {name} was given twice, as {first.value!r} and {value!r}; give it once"
            )
        setattr(namespace, self.dest, tuple(loras.values()))


class Switch(Once, argparse.BooleanOptionalAction):
    """--name and --no-name."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        super().__call__(parser, namespace, option == self.option_strings[0])

    def repeated(self, first: str, second: str) -> None:
        raise SetupError(f"{' contradicts '.join(self.option_strings)}; give one of them")
