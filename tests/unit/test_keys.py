"""The file of --api-keys, and the files of --tls-cert and --tls-key."""

import pytest
from cryptography.hazmat.primitives import serialization as pem
from starlette.testclient import TestClient

from tests.support.certificates import issue
from triton_lm.api.errors import SetupError
from triton_lm.cli.exposure import place_triton
from triton_lm.cli.main import main
from triton_lm.cli.process import Address
from triton_lm.gateway.app import create_app
from triton_lm.gateway.key import KEY_VARIABLE, read_keys

A, B = "sk-aaaaaaaaaaaaaaaaaaaa", "bbbbbbbb/bbbbbbbb+bbbb=="
BOTH = f"ann {A}\nzoë {B}\n"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "keys").write_text(BOTH, "utf-8")
    return tmp_path / "keys"


def names(keys):
    """Whom A and B stand for."""
    callers = (keys.identify({"x-api-key": key}) for key in (A, B))
    return [caller and caller.name for caller in callers]


@pytest.mark.parametrize(
    "data",
    [
        BOTH.replace("\n", "\r\n").encode("utf-8-sig"),
        BOTH.encode("utf-16"),
        f"# team\n\n  ann\t{A}  # laptop\nzoë\u00a0{B}".encode(),
        f'"ann","{A}",\n,,\nzoë;{B}\n'.encode(),
        f"ann: {A}\nzoë={B}\n".encode(),
    ],
)
def test_a_file_is_read_as_people_save_it(file, data):
    file.write_bytes(data)
    assert names(read_keys(file)) == ["ann", "zoë"]


@pytest.mark.parametrize(
    "line",
    [
        *(B, "name key", f"bob {B} {B}", f"bob {A}"),
        *(f"{B} bob", f"{A} bob@example.com.au", f"{A} alexander.hamilton"),  # swapped columns
    ],
)
def test_a_bad_line_is_named_and_never_quoted(file, line):
    file.write_text(f"ann {A}\n\n{line}\n")
    with pytest.raises(SetupError, match="keys: line 3 ") as caught:
        read_keys(file)
    assert A[:8] not in str(caught.value)
    assert B[:8] not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"ann {A}\nann {B}", ["ann", "ann"]),
        (f"ann {A}\noops\n# zoë {B}", ["ann", None]),
        (f"ann {A}\nbob {A}\nann {A}\nbob {B}", [None, "bob"]),
        ("", [None, None]),
        (None, [None, None]),
    ],
)
def test_only_the_good_lines_of_the_present_file_admit(file, text, expected, caplog):
    keys = read_keys(file)
    file.unlink()
    if text is not None:
        file.write_text(text, "utf-8")
    assert names(keys) == expected
    assert keys.identify({}) is keys.identify({"authorization": "Bearer "}) is None
    assert keys.identify({"x-api-key": keys.own_key})
    assert len(caplog.records) == 1
    assert A not in caplog.text
    file.write_text(BOTH, "utf-8")
    assert names(keys) == ["ann", "zoë"]


def test_a_secret_is_followed_through_kubernetes_swap_of_links(tmp_path):
    for folder, key in (("old", A), ("new", B)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "keys").write_text(f"ann {key}")
    (tmp_path / "..data").symlink_to("old")
    (tmp_path / "keys").symlink_to("..data/keys")
    keys = read_keys(tmp_path / "keys")
    (tmp_path / "..data_tmp").symlink_to("new")
    (tmp_path / "..data_tmp").replace(tmp_path / "..data")
    assert names(keys) == [None, "ann"]


@pytest.mark.parametrize("path", ["/metrics", "/metrics/routing"])
def test_a_users_key_opens_no_metrics(file, path):
    gateway = TestClient(create_app("never dialled", read_keys(file)))
    assert gateway.get(path, headers={"x-api-key": A}).status_code == 403


def test_a_file_keeps_triton_on_loopback_and_excludes_the_variable(file, monkeypatch):
    address = place_triton(Address("192.0.2.1"), [], True, read_keys(file))
    assert set(address.triton_hosts.values()) == {"127.0.0.1"}
    monkeypatch.setenv(KEY_VARIABLE, A)
    with pytest.raises(SetupError, match="not both"):
        read_keys(file)


def test_bad_files_stop_serve_before_it_looks_for_the_checkpoint(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("triton_lm.cli.main.require_free", lambda *_: None)
    own, other = issue(tmp_path, "own"), issue(tmp_path, "other")
    key = pem.load_pem_private_key(own.key.read_bytes(), None)
    locked = tmp_path / "locked"
    encryption = pem.BestAvailableEncryption(b"password")
    locked.write_bytes(key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, encryption))
    cert = f"--tls-cert={own.cert}"
    for flags, message in (
        ([cert], "go together"),
        (["--tls-cert=", "--tls-key="], "go together"),
        ([cert, f"--tls-key={locked}"], "it is encrypted"),
        ([cert, f"--tls-key={other.key}"], "it is not the key of"),
        ([cert, f"--tls-key={own.cert}"], "holds no private key"),
        ([cert, f"--tls-key={tmp_path / 'absent'}"], "No such file"),
        ([f"--tls-cert={own.key}", f"--tls-key={own.cert}"], "as certificates in PEM"),
        (["--api-keys="], "not a regular file"),
    ):
        assert main(["serve", str(tmp_path / "absent"), "--openai-port=8080", *flags]) == 1
        assert message in capsys.readouterr().err
