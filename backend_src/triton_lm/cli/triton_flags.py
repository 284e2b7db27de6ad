"""Reads the arguments after `--`, which `serve` hands on to tritonserver."""

from collections.abc import Iterator
from typing import NamedTuple

from ..api.errors import SetupError
from .notes import note

SERVICES = ("http", "grpc", "metrics")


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


def triton_text(extra: list[str], name: str) -> str:
    """The value that tritonserver will take for a flag, or ""."""
    values = [flag.value for flag in triton_flags(extra) if flag.means(name)]
    return values[-1] if values else ""


def triton_value(extra: list[str], name: str) -> str:
    """The same in lower case, to compare with keywords."""
    return triton_text(extra, name).lower()


def is_off(extra: list[str], name: str) -> bool:
    return triton_value(extra, name) in ("false", "off", "0")


def take_ports(extra: list[str]) -> tuple[list[str], list[str]]:
    """Split off the port flags. `serve` must know the ports, so it reads them as its own flags."""
    own = []
    rest = []
    for flag in triton_flags(extra):
        meant = [service for service in SERVICES if flag.means(f"--{service}-port")]
        if len(meant) == 1:
            own.append(f"--{meant[0]}-port={flag.value}")
        else:
            rest += flag.words
    return own, rest


def check_triton_flags(extra: list[str], host: str) -> None:
    """Refuse the arguments that cut `serve` off from Triton, and mention the other overrides."""
    if is_off(extra, "--allow-http"):
        raise SetupError("serve watches Triton over HTTP; drop --allow-http")
    replaceable = [*(f"--{service}-address" for service in SERVICES), "--backend-directory"]
    for flag in triton_flags(extra):
        names_regions = flag.value.startswith("python,shm-region-prefix-name=")
        if names_regions or (any(map(flag.means, replaceable)) and flag.value != host):
            note(f"{' '.join(flag.words)} replaces the value that serve gives Triton")
