"""The gateway's TLS settings: from its own flags, and under `serve` also from Triton's."""

import argparse
import ssl
from dataclasses import dataclass, fields, replace
from pathlib import Path

from ..api.errors import SetupError
from ..gateway.tls import Tls
from .triton_flags import triton_flags, triton_text


@dataclass(frozen=True)
class TlsFlags:
    """The values of the flags --triton-NAME."""

    tls: bool = False
    root_cert: str = ""
    server_name: str = ""
    client_cert: str = ""
    client_key: str = ""

    @classmethod
    def of(cls, args: argparse.Namespace) -> "TlsFlags":
        flags = cls(**{flag.name: getattr(args, f"triton_{flag.name}") for flag in fields(cls)})
        if bool(flags.client_cert) != bool(flags.client_key):
            raise SetupError("--triton-client-cert and --triton-client-key go together; give both")
        return flags

    @property
    def given(self) -> bool:
        return self != TlsFlags()


def add_tls_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "TLS from the gateway to Triton, which each of these turns on"
    )
    group.add_argument(
        "--triton-tls", action="store_true", help="for a certificate from a public authority"
    )
    for name, metavar, text in (
        ("root-cert", "FILE", "the certificates to trust: an authority's, or Triton's own"),
        ("server-name", "NAME", "the name in Triton's certificate, if it is not the host's"),
        ("client-cert", "FILE", "the gateway's certificate, for mutual TLS"),
        ("client-key", "FILE", "that certificate's private key"),
    ):
        group.add_argument(f"--triton-{name}", default="", metavar=metavar, help=text)


def read_tls(flags: TlsFlags) -> Tls | None:
    """None is plain text. gRPC would take a bad file, and fail each call without naming it."""
    if not flags.given:
        return None
    tls = Tls(server_name=flags.server_name or None)
    if flags.root_cert:
        tls = replace(tls, root_cert=_read_certificates(flags.root_cert))
    if flags.client_cert:
        tls = replace(tls, client_cert=_read_certificates(flags.client_cert))
        tls = replace(tls, client_key=_read_key(flags.client_key, flags.client_cert))
    return tls


def tls_to_own_triton(flags: TlsFlags, extra: list[str]) -> Tls | None:
    """Unless the flags say otherwise, trust only the certificate that Triton is given.

    For mutual TLS, the gateway shows that same certificate.
    """
    uses_tls, is_mutual = _triton_mode(extra)
    if not uses_tls:
        if flags.given:
            raise SetupError("Triton's gRPC port has no TLS; add -- --grpc-use-ssl=true")
        return None
    cert = triton_text(extra, "--grpc-server-cert")
    key = triton_text(extra, "--grpc-server-key")
    if not (cert and key):
        raise SetupError("TLS on Triton's gRPC port needs --grpc-server-cert and --grpc-server-key")
    flags = replace(flags, root_cert=flags.root_cert or cert)
    flags = replace(flags, server_name=flags.server_name or _name_in(cert))
    if is_mutual and not flags.client_cert:
        flags = replace(flags, client_cert=cert, client_key=key)
    return read_tls(flags)


def _triton_mode(extra: list[str]) -> tuple[bool, bool]:
    """Whether it uses TLS, and whether that is mutual."""
    uses_tls = False
    is_mutual = False
    for flag in triton_flags(extra):
        is_on = flag.value.lower() in ("true", "on", "1")
        if flag.name == "--grpc-use-ssl":
            uses_tls = is_on
        elif flag.means("--grpc-use-ssl-mutual"):
            uses_tls = True  # Triton does so even if this flag is false
            is_mutual = is_on
    return uses_tls, is_mutual


def _name_in(cert: str) -> str:
    """A name that the certificate is for. It seldom has the loopback address that we dial."""
    try:
        from cryptography import x509
    except ModuleNotFoundError:
        raise SetupError("TLS needs cryptography; install triton-lm's extra [openai]") from None
    certificate = x509.load_pem_x509_certificate(_read_certificates(cert))
    names: list[object] = []
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            names += extension.value.get_values_for_type(x509.DNSName)
            names += extension.value.get_values_for_type(x509.IPAddress)
    common_names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    names += [name.value for name in common_names]
    if not names:
        raise SetupError(f"the certificate {cert!r} names no host; issue it for one")
    return str(names[0])


def _read_certificates(file: str) -> bytes:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
        return Path(file).read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {file!r} as certificates in PEM: {error.strerror}") from None


def _read_key(file: str, cert: str) -> bytes:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(cert, file, password="")
        return Path(file).read_bytes()
    except OSError as error:
        problem = f"cannot read {file!r} as the unencrypted key of {cert!r} in PEM"
        raise SetupError(f"{problem}: {error.strerror}") from None
