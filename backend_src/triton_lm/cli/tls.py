"""The gateway's TLS settings: from its own flags, and under `serve` also from Triton's."""

import argparse
import ssl
from dataclasses import replace
from pathlib import Path

from ..api.errors import SetupError
from ..gateway.tls import Https, Tls
from .triton_flags import triton_flags, triton_text

_MISMATCH = "it is not the key of that file's first certificate"
_KEY_FAULTS = {  # by OpenSSL's reason
    None: "it holds no private key",
    "KEY_VALUES_MISMATCH": _MISMATCH,
    "NO_CERTIFICATE_ASSIGNED": _MISMATCH,  # the key is of another algorithm
}


def add_tls_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("HTTPS for the gateway's clients")
    text = "the gateway's certificate in PEM, followed by any intermediate ones"
    group.add_argument("--tls-cert", metavar="FILE", help=text)
    group.add_argument("--tls-key", metavar="FILE", help="its private key in PEM, not encrypted")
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


def read_https(args: argparse.Namespace) -> Https | None:
    """None is plain HTTP. An empty name, as from an unset variable, is an error instead."""
    if args.tls_cert is None and args.tls_key is None:
        return None
    if not (args.tls_cert and args.tls_key):
        raise SetupError("--tls-cert and --tls-key go together; give a file for each")
    _read_certificates(args.tls_cert)
    _require_key_of(args.tls_cert, args.tls_key)
    return Https(args.tls_cert, args.tls_key)


def read_tls(args: argparse.Namespace) -> Tls | None:
    """None is plain text. gRPC would take a bad file, and fail each call without naming it."""
    if bool(args.triton_client_cert) != bool(args.triton_client_key):
        raise SetupError("--triton-client-cert and --triton-client-key go together; give both")
    tls = Tls(server_name=args.triton_server_name or None)
    if args.triton_root_cert:
        tls = replace(tls, root_cert=_read_certificates(args.triton_root_cert))
    if args.triton_client_cert:
        tls = _with_identity(tls, args.triton_client_cert, args.triton_client_key)
    return tls if args.triton_tls or tls != Tls() else None


def tls_to_own_triton(given: Tls | None, extra: list[str]) -> Tls | None:
    """Unless the gateway's flags say otherwise, trust only the certificate that Triton is given.

    For mutual TLS, the gateway shows that same certificate.
    """
    uses_tls, is_mutual = _triton_mode(extra)
    if not uses_tls:
        if given:
            raise SetupError("Triton's gRPC port has no TLS; add -- --grpc-use-ssl=true")
        return None
    cert = triton_text(extra, "--grpc-server-cert")
    key = triton_text(extra, "--grpc-server-key")
    if not (cert and key):
        raise SetupError("TLS on Triton's gRPC port needs --grpc-server-cert and --grpc-server-key")
    tls = given or Tls()
    tls = replace(tls, root_cert=tls.root_cert or _read_certificates(cert))
    tls = replace(tls, server_name=tls.server_name or _name_in(cert))
    return _with_identity(tls, cert, key) if is_mutual and not tls.client_cert else tls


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


def _with_identity(tls: Tls, cert: str, key: str) -> Tls:
    """With the certificate that the gateway shows for mutual TLS."""
    client_cert = _read_certificates(cert)
    _require_key_of(cert, key)
    return replace(tls, client_cert=client_cert, client_key=Path(key).read_bytes())


def _require_key_of(cert: str, key: str) -> None:
    problem = f"cannot read {key!r} as the unencrypted key of {cert!r} in PEM"

    def refuse_password() -> str:  # OpenSSL would ask for it on the terminal
        raise SetupError(f"{problem}: it is encrypted; decrypt it with `openssl pkey`")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError as error:
        cause = _KEY_FAULTS.get(error.reason, error.strerror)
        raise SetupError(f"{problem}: {cause}") from None
    except OSError as error:
        raise SetupError(f"{problem}: {error.strerror}") from None
