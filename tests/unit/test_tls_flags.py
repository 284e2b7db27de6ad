"""The gateway's TLS settings, from its own flags and from Triton's."""

import pytest

from tests.support.certificates import issue
from triton_lm.api.errors import SetupError
from triton_lm.cli.arguments import make_parser
from triton_lm.cli.tls import read_tls, tls_to_own_triton
from triton_lm.gateway.tls import Tls


def tls_of(*flags):
    return read_tls(make_parser().parse_args(["gateway", *flags]))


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
    assert tls_to_own_triton(tls_of(), extra) == expected.get(mode)


def test_the_gateways_own_flags_come_first(tmp_path):
    own = issue(tmp_path, "triton.test")
    extra = ["--grpc-use-ssl-mutual=true", f"--grpc-server-cert={own.cert}"]
    extra.append(f"--grpc-server-key={own.key}")
    given = Tls(b"root", "another.test", b"cert", b"key")
    assert tls_to_own_triton(given, extra) == given


def test_flags_that_cannot_work_are_refused_by_name(tmp_path):
    one, other = issue(tmp_path, "one"), issue(tmp_path, "other")
    client_cert = f"--triton-client-cert={one.cert}"
    for flags, message in (
        ([f"--triton-root-cert={tmp_path}/absent"], "absent' as certificates in PEM: No such"),
        ([f"--triton-root-cert={one.key}"], "Key.pem' as certificates in PEM"),
        ([client_cert, f"--triton-client-key={other.key}"], "unencrypted key of"),
        ([client_cert], "go together; give both"),
    ):
        with pytest.raises(SetupError, match=message):
            tls_of(*flags)
    with pytest.raises(SetupError, match="has no TLS"):
        tls_to_own_triton(tls_of("--triton-tls"), [])
    with pytest.raises(SetupError, match="needs --grpc-server-cert and --grpc-server-key"):
        tls_to_own_triton(tls_of(), ["--grpc-use-ssl=true"])
