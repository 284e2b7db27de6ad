"""Certificates for tests of TLS."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Identity(NamedTuple):
    cert: Path
    key: Path


def issue(folder, name, authority=None, *extensions):
    """A certificate for the host `name`. With no authority to sign it, it is an authority."""
    key = signing_key = ec.generate_private_key(ec.SECP256R1())
    subject = issuer = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"for {name}")])
    if authority:
        signing_key = serialization.load_pem_private_key(authority.key.read_bytes(), None)
        issuer = x509.load_pem_x509_certificate(authority.cert.read_bytes()).subject
    now, day = datetime.now(UTC), timedelta(days=1)
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), serial, now - day, now + day
    )
    for extension in (
        x509.BasicConstraints(ca=authority is None, path_length=None),
        x509.SubjectAlternativeName([x509.DNSName(name)]),
        *extensions,
    ):
        builder = builder.add_extension(extension, critical=False)
    identity = Identity(folder / f"{name}.Cert.pem", folder / f"{name}.Key.pem")
    pem = serialization.Encoding.PEM
    identity.cert.write_bytes(builder.sign(signing_key, hashes.SHA256()).public_bytes(pem))
    identity.key.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return identity
