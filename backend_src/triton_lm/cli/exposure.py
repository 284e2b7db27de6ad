"""Chooses where Triton's own ports listen. They ask for no key, and can load models."""

from dataclasses import replace

from ..gateway.key import Keys
from .notes import note
from .process import Address
from .triton_flags import SERVICES, triton_value

_LOOPBACK = "127.0.0.1"


def place_triton(address: Address, extra: list[str], has_gateway: bool, keys: Keys) -> Address:
    """Each port is where `extra` names it, or else on loopback with a key, or else on --host."""
    default = _LOOPBACK if keys.source else address.host
    hosts = {
        service: triton_value(extra, f"--{service}-address").strip("[]") or default
        for service in SERVICES
    }
    if keys.source:
        _say_what_the_key_guards(keys.source, hosts, address.host, has_gateway)
    return replace(address, triton_hosts=hosts)


def _say_what_the_key_guards(
    source: str, hosts: dict[str, str], gateway_host: str, has_gateway: bool
) -> None:
    if has_gateway:
        note(f"{source} guards the gateway, on {gateway_host}")
    else:
        note(f"{source} guards nothing here: only the gateway checks it; add --openai-port")
    for service, host in hosts.items():
        port = f"Triton's {service} port asks for no key"
        if host == _LOOPBACK:
            note(f"{port}, so it stays on {host}; to open it, add -- --{service}-address=HOST")
        else:
            note(f"{port}, and is open on {host}, as --{service}-address says")
