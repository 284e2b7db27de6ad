"""Chooses where Triton's own ports listen. They ask for no key, and can load models."""

from dataclasses import replace

from ..gateway.key import KEY_VARIABLE, api_key
from .notes import note
from .process import Address
from .triton_flags import SERVICES, triton_value

_LOOPBACK = "127.0.0.1"


def place_triton(address: Address, extra: list[str], has_gateway: bool) -> Address:
    """Each port is where `extra` names it, or else on loopback with a key, or else on --host."""
    has_key = bool(api_key())
    default = _LOOPBACK if has_key else address.host
    hosts = {
        service: triton_value(extra, f"--{service}-address").strip("[]") or default
        for service in SERVICES
    }
    if has_key:
        _say_what_the_key_guards(hosts, address.host, has_gateway)
    return replace(address, triton_hosts=hosts)


def _say_what_the_key_guards(hosts: dict[str, str], gateway_host: str, has_gateway: bool) -> None:
    if has_gateway:
        note(f"{KEY_VARIABLE} guards the gateway, on {gateway_host}")
    else:
        note(f"{KEY_VARIABLE} guards nothing here: only the gateway checks it; add --openai-port")
    for service, host in hosts.items():
        port = f"Triton's {service} port asks for no key"
        if host == _LOOPBACK:
            note(f"{port}, so it stays on {host}; to open it, add -- --{service}-address=HOST")
        else:
            note(f"{port}, and is open on {host}, as --{service}-address says")
