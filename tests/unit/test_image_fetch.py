"""Fetching images from servers on loopback, and the setting that names their hosts."""

import asyncio
import gzip
import logging
import ssl
from contextlib import ExitStack

import pytest

from tests.support.certificates import issue
from triton_lm.api.errors import RequestError, SetupError
from triton_lm.api.hosts import parse_hosts
from triton_lm.api.settings import Settings
from triton_lm.images import fetch
from triton_lm.images.fetch import fetch_image


def response(status, *headers, body=b""):
    lines = [f"HTTP/1.1 {status} SECRET", "Connection: close", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


FILE = response(200, body=b"file")


class Server:
    """Gives its replies in order. With none left, it starts a body that never ends."""

    def __init__(self, *replies):
        self.replies = list(replies)
        self.num_connections = 0
        self.requests = []
        self.stalls = asyncio.Queue()
        self.hang_ups = asyncio.Queue()

    async def answer(self, reader, writer):
        self.num_connections += 1
        try:
            self.requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
            if self.replies:
                writer.write(self.replies.pop(0))
            else:
                writer.write(FILE)
                self.stalls.put_nowait(None)
                await reader.read()
        finally:
            self.hang_ups.put_nowait(None)
            writer.close()


@pytest.fixture
def run():
    loop = asyncio.new_event_loop()
    yield loop.run_until_complete
    loop.run_until_complete(loop.shutdown_default_executor())
    loop.close()


@pytest.fixture
def serve(run):
    def start(*replies, address="127.0.0.1", tls=None):
        server = Server(*replies)
        listener = run(asyncio.start_server(server.answer, address, 0, ssl=tls))
        stack.callback(listener.close)
        server.port = listener.sockets[0].getsockname()[1]
        server.host = f"{address}:{server.port}"
        server.url = f"http://{server.host}/SECRET?key=SECRET"
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture
def refusal(run):
    def problem(url, hosts):
        with pytest.raises(RequestError) as caught:
            run(fetch_image("images[1]", url, hosts))
        assert caught.value.field == "images[1]"
        assert caught.value.__context__ is None
        assert "secret" not in str(caught.value).lower()
        return caught.value.problem

    return problem


def test_by_default_nothing_is_fetched(serve, refusal):
    server = serve(FILE)
    assert "data: URL, or stamp it with --image-hosts" in refusal(server.url, Settings.image_hosts)
    assert server.num_connections == 0


def test_redirects_among_named_hosts_carry_no_credentials(
    run, serve, monkeypatch, tmp_path, caplog
):
    proxy = serve(FILE)
    second = serve(response(307, "Location: /c", "Set-Cookie: a=b"), FILE)
    first = serve(response(302, f"Location: {second.url}", "Set-Cookie: a=b"))
    (tmp_path / "netrc").write_text("default login me password mine")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", f"http://{proxy.host}")
    monkeypatch.setenv("no_proxy", "")
    caplog.set_level(logging.INFO)
    assert run(fetch_image("images", first.url, f"{first.host}, {second.host}")) == b"file"
    assert first.requests[0].startswith("GET /SECRET?key=SECRET ")
    assert second.requests[1].startswith("GET /c ")
    for request in first.requests + second.requests:
        names = {line.split(":")[0] for line in request.strip().splitlines()[1:]}
        assert names == {"Host", "Accept", "Accept-Encoding", "User-Agent"}
    assert proxy.num_connections == 0
    assert "SECRET" not in caplog.text


def test_another_host_is_never_contacted(serve, refusal):
    named = serve()
    other = serve(FILE)
    elsewhere = serve(FILE, address="127.0.0.2")
    hosts = f"{named.host},127.0.0.1,127.0.0.1:{elsewhere.port}"
    for url, problem in {
        other.url: f"'{other.host}', which --image-hosts does not name",
        elsewhere.url: "does not name",
        f"http://{other.host}#@{named.host}/": "does not name",
        f"http://{named.host}@{other.host}/": "no user name",
        f"http://me:SECRET@{named.host}/": "no user name",
        f"ftp://{named.host}/": "must start with http",
        f"http://{named.host}SECRET/": "not valid",
    }.items():
        assert problem in refusal(url, hosts)
        named.replies = [response(302, f"Location: {url}")]
        assert problem in refusal(named.url, hosts)
    assert other.num_connections == elsewhere.num_connections == 0


BAD_REPLIES = {
    "status 403": [response(403, body=b"SECRET")],
    "status 302": [response(302)],
    "limit of 5 times": [response(301, "Location: /SECRET")] * 6,
    "broken": [b"SECRET\r\n\r\n"],
    "cut short": [response(200, "Content-Length: 99", body=b"SECRET")],
    "other than gzip": [response(200, "Content-Encoding: gzip, gzip")],
    "limit of 32 MiB": [response(200, f"Content-Length: {(32 << 20) + 1}")],
}


@pytest.mark.parametrize("problem", BAD_REPLIES)
def test_a_bad_reply_is_refused_and_not_quoted(serve, refusal, problem):
    server = serve(*BAD_REPLIES[problem])
    assert problem in refusal(server.url, server.host)
    assert not server.replies


@pytest.mark.parametrize(("encoding", "encode"), [("identity", bytes), ("gzip", gzip.compress)])
def test_the_limit_counts_decoded_bytes(run, serve, refusal, monkeypatch, encoding, encode):
    monkeypatch.setattr(fetch, "MAX_IMAGE_BYTES", 1000)
    header = f"Content-Encoding: {encoding}"
    server = serve(*(response(200, header, body=encode(bytes(size))) for size in (1000, 1001)))
    assert run(fetch_image("images", server.url, server.host)) == bytes(1000)
    assert "larger than the limit" in refusal(server.url, server.host)


def test_a_slow_host_runs_out_of_time(serve, refusal, monkeypatch):
    monkeypatch.setattr(fetch, "MAX_SECONDS", 0.1)
    server = serve()
    assert "limit of 0.1 seconds" in refusal(server.url, server.host)


def test_few_run_at_once_and_cancelling_hangs_up(run, serve, monkeypatch):
    monkeypatch.setattr(fetch, "MAX_AT_ONCE", 1)
    slow = serve()
    quick = serve(FILE)

    async def scenario():
        first = asyncio.create_task(fetch_image("images", slow.url, slow.host))
        await slow.stalls.get()
        second = asyncio.create_task(fetch_image("images", quick.url, quick.host))
        await asyncio.wait([second], timeout=0.1)
        assert quick.num_connections == 0
        first.cancel()
        await slow.hang_ups.get()
        assert await second == b"file"
        assert first.cancelled()

    run(scenario())


def test_https_needs_a_trusted_certificate(run, serve, refusal, monkeypatch, tmp_path, request):
    request.addfinalizer(fetch._tls_context.cache_clear)
    identity = issue(tmp_path, "localhost")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*identity)
    server = serve(response(200, "Content-Length: 4", body=b"file"), tls=tls)
    host = f"LocalHost:{server.port}"
    assert "not trusted" in refusal(f"https://{host}/", host)
    monkeypatch.setenv("SSL_CERT_FILE", str(identity.cert))
    fetch._tls_context.cache_clear()
    assert run(fetch_image("images", f"https://{host}/", host)) == b"file"
    assert "not trusted" in refusal(f"https://{server.host}/", server.host)  # it is for a name


@pytest.mark.parametrize(
    ("entry", "scheme", "name", "port", "is_allowed"),
    [
        ("Example.com", "https", "example.com", 443, True),
        ("example.com", "http", "example.com", 80, True),
        ("example.com", "http", "example.com", 443, False),
        ("example.com", "https", "a.example.com", 443, False),
        ("example.com:9000", "http", "example.com", 80, False),
        ("*.example.com", "https", "a.b.example.com", 443, True),
        ("*.example.com", "https", "example.com", 443, False),
        ("*.example.com", "https", "anexample.com", 443, False),
        ("*.example.com", "https", "a.example.com.test", 443, False),
        ("*.example.com", "https", "a.test%00.example.com", 443, False),
        ("[fd00:0::5]:81", "http", "fd00::0:5", 81, True),
        ("[fd00::5]", "http", "fd00::6", 80, False),
    ],
)
def test_what_an_entry_allows(entry, scheme, name, port, is_allowed):
    (host,) = parse_hosts(entry)
    assert host.allows(scheme, name, port) == is_allowed


def test_the_setting_is_checked():
    wildcards = ["*", "*.com", "a*.b.com", "*.0.0.1"]
    for value in [*wildcards, "https://a.com", "a.com/b", "me@a", "a,", "a:0", "a:65536", "[:]"]:
        with pytest.raises(SetupError, match="image_hosts must be a list such as"):
            Settings(image_hosts=value)
    with pytest.raises(SetupError, match="text_only"):
        Settings(image_hosts="example.com", text_only=True)
