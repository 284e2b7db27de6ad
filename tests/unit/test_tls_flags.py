"""The gateway's TLS settings, from its own flags and from Triton's."""

import pytest

from tests.support.certificates import issue
from triton_lm.api.errors import SetupError
from triton_lm.cli.tls import TlsFlags, read_tls, tls_to_own_triton
from triton_lm.gateway.tls import Tls


@pytest.mark.parametrize(
    ("words", "mode"),
    [
        ("", None),
        ("--grpc-use-ssl=false", None),
        ("--grpc-use-ssl ON", "tls"),
        ("--grpc-use-ssl-mutual=false", "tls"),  # as in Triton
        ("--grpc-use-ssl=false --grpc-use-ssl-mut=1", "mutual"),
        ("--grpc-use-ssl-mutual=true --grpc-use-ssl=true", "mutual"),
    ],
)
def test_serve_follows_tritons_flags(tmp_path, words, mode):
    own = issue(tmp_path, "triton.test")
    cert, key = own.cert.read_bytes(), own.key.read_bytes()
    extra = [*words.split(), f"--grpc-server-cert={own.cert}", "--grpc-server-key", str(own.key)]
    expected = {"tls": Tls(cert, "triton.test"), "mutual": Tls(cert, "triton.test", cert, key)}
    assert tls_to_own_triton(TlsFlags(), extra) == expected.get(mode)


def test_flags_that_cannot_work_are_refused_by_name(tmp_path):
    one, other = issue(tmp_path, "one"), issue(tmp_path, "other")
    for flags, message in (
        (TlsFlags(root_cert=str(tmp_path / "absent")), "absent' as certificates in PEM: No such"),
        (TlsFlags(root_cert=str(one.key)), "Key.pem' as certificates in PEM"),
        (TlsFlags(client_cert=str(one.cert), client_key=str(other.key)), "unencrypted key of"),
    ):
        with pytest.raises(SetupError, match=message):
            read_tls(flags)
    with pytest.raises(SetupError, match="has no TLS"):
        tls_to_own_triton(TlsFlags(tls=True), [])
    with pytest.raises(SetupError, match="needs --grpc-server-cert and --grpc-server-key"):
        tls_to_own_triton(TlsFlags(), ["--grpc-use-ssl=true"])
