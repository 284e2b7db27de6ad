"""The hosts that images may be fetched from, as the setting `image_hosts` names them."""

import re
from ipaddress import IPv6Address
from typing import NamedTuple

_NAME = r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*"
# A domain after `*.` ends in a word, so that no IP address falls under it.
_ENTRY = re.compile(
    rf"(?:(?P<name>{_NAME}|\*\.{_NAME}\.[a-z][a-z0-9-]*)|\[(?P<ipv6>[0-9a-f:.]+)\])"
    r"(?::(?P<port>[1-9][0-9]{0,4}))?"
)
_EXPECTED = "a list such as example.com,*.example.org,10.0.0.5:9000,[fd00::5]"
USUAL_PORTS = {"http": 80, "https": 443}


class Host(NamedTuple):
    name: str  # in lower case; *.example.com is every name under example.com
    port: int | None  # None is the usual one of the URL's scheme

    def allows(self, scheme: str, name: str, port: int) -> bool:
        if port != (self.port or USUAL_PORTS[scheme]):
            return False
        if self.name.startswith("*."):
            return bool(re.fullmatch(_NAME + re.escape(self.name[1:]), name))
        if ":" in name:  # an IPv6 address has many spellings
            return str(IPv6Address(name)) == self.name
        return name == self.name


def parse_hosts(value: str) -> list[Host]:
    return [_parse_host(entry.strip().lower()) for entry in value.split(",")] if value else []


def _parse_host(entry: str) -> Host:
    match = _ENTRY.fullmatch(entry)
    if not match or int(match["port"] or 0) > 65535:
        raise ValueError(_EXPECTED)
    try:
        name = match["name"] or str(IPv6Address(match["ipv6"]))
    except ValueError:
        raise ValueError(_EXPECTED) from None
    return Host(name, int(match["port"]) if match["port"] else None)
