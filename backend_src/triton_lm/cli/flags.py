"""Keeps a flag that is given twice from being overridden silently."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..api.errors import SetupError
from ..api.loras import Lora

SERVICES = ("http", "grpc", "metrics")
LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # for the hosts that mean every address


class Once(argparse.Action):
    """Stores a value, and refuses a second one that differs."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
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
        _note(f"{self.option_strings[0]} {second} replaces the earlier {first}")


class AddLora(argparse.Action):
    """Collects each NAME=SOURCE, and refuses a name that is given two sources."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        name, equals, value = values.partition("=")
        if not equals:
            raise SetupError(f"--lora must be NAME=PATH_OR_HUB_ID, got {values!r}")
        value = os.path.abspath(value) if os.path.isdir(value) else value  # it may hold an @
        loras = {each.name: each for each in getattr(namespace, self.dest) or ()}
        if (first := loras.setdefault(name, new := Lora.parse(name, value))) != new:
            raise SetupError(
                f"--lora {name} was given twice, as {first.value!r} and {value!r}; give it once"
            )
        setattr(namespace, self.dest, tuple(loras.values()))


class Switch(Once):
    """--name and --no-name."""

    def __init__(self, option_strings: Sequence[str], dest: str, **options: Any) -> None:
        (flag,) = option_strings
        super().__init__([flag, f"--no-{flag[2:]}"], dest, nargs=0, **options)

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        super().__call__(parser, namespace, option_string == self.option_strings[0])

    def repeated(self, first: str, second: str) -> None:
        raise SetupError(f"{' contradicts '.join(self.option_strings)}; give one of them")

    def format_usage(self) -> str:
        return " | ".join(self.option_strings)


class TritonFlag(NamedTuple):
    """One of the arguments after --."""

    name: str
    value: str
    words: list[str]  # as typed

    def means(self, flag: str) -> bool:
        return len(self.name) > len("--") and flag.startswith(self.name)  # Triton allows prefixes


def triton_flags(extra: list[str]) -> Iterator[TritonFlag]:
    starts = [i for i, word in enumerate(extra) if i == 0 or word.startswith("--")]
    for start, end in zip(starts, [*starts[1:], len(extra)], strict=False):
        name, _, value = "=".join(extra[start:end]).partition("=")
        yield TritonFlag(name, value, extra[start:end])


def triton_value(extra: list[str], name: str) -> str:
    """The value that tritonserver will take for a flag, in lower case, or ""."""
    values = [flag.value.lower() for flag in triton_flags(extra) if flag.means(name)]
    return values[-1] if values else ""


def is_off(extra: list[str], name: str) -> bool:
    return triton_value(extra, name) in ("false", "off", "0")


def take_ports(extra: list[str]) -> tuple[list[str], list[str]]:
    """Split off the port flags. `serve` must know the ports, so it reads them as its own flags."""
    own, rest = [], []
    for flag in triton_flags(extra):
        meant = [name for service in SERVICES if flag.means(name := f"--{service}-port")]
        if len(meant) == 1:
            own.append(f"{meant[0]}={flag.value}")
        else:
            rest += flag.words
    return own, rest


def check_triton_flags(extra: list[str], host: str) -> None:
    """Refuse the arguments that cut `serve` off from Triton, and mention the other overrides."""
    if is_off(extra, "--allow-http"):
        raise SetupError("serve watches Triton over HTTP; drop --allow-http")
    target = LOOPBACK_OF.get(host, host)  # where serve looks for Triton
    if triton_value(extra, "--http-address") not in ("", host, target, "0.0.0.0"):
        raise SetupError(f"--http-address contradicts --host {host}; give only --host")
    replaceable = [*(f"--{service}-address" for service in SERVICES), "--backend-directory"]
    for flag in triton_flags(extra):
        names_regions = flag.value.startswith("python,shm-region-prefix-name=")
        if names_regions or (any(map(flag.means, replaceable)) and flag.value != host):
            _note(f"{' '.join(flag.words)} replaces the value that serve gives Triton")


def _note(text: str) -> None:
    print(f"triton-lm: {text}", file=sys.stderr)
