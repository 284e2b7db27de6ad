"""How the gateway secures its connections: to Triton's gRPC port, and from its clients."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tls:
    """Certificates and the key are in PEM. Triton's certificate is always verified."""

    root_cert: bytes | None = None  # what to trust; None is gRPC's list of public authorities
    server_name: str | None = None  # what Triton's certificate must name; None is the host dialled
    client_cert: bytes | None = None  # with its key, for mutual TLS
    client_key: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Https:
    """The files, in PEM, with which the gateway answers its clients."""

    cert: str
    key: str
