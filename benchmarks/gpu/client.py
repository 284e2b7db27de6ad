"""HTTP clients for servers on this machine, from the standard library alone."""

import json
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from io import BufferedReader, BytesIO
from types import SimpleNamespace
from typing import Any, NamedTuple

HOST = "127.0.0.1"
_PATIENCE = 120  # seconds
_EVENT = b"data: "
_LAST_CHUNK = b"\r\n0\r\n\r\n"

Json = dict[str, Any]


class Route(NamedTuple):
    port: int
    path: str


@contextmanager
def request(route: Route, body: Json | None = None) -> Iterator[HTTPResponse]:
    """A POST, or a GET if there is no body. Leaving disconnects."""
    with closing(HTTPConnection(HOST, route.port, timeout=_PATIENCE)) as connection:
        if body is None:
            connection.request("GET", route.path)
        else:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", route.path, json.dumps(body), headers)
        with connection.getresponse() as response:
            _require_success(response)
            yield response


def post(route: Route, body: Json) -> Json:
    with request(route, body) as response:
        return _parse(response.read())


def events(response: HTTPResponse) -> Iterator[Json]:
    for line in response:
        if line.startswith(_EVENT) and b"[DONE]" not in line:
            yield _parse(line.removeprefix(_EVENT))


def timed_streams(route: Route, bodies: list[Json]) -> list[list[tuple[float, Json]]]:
    """Sends all at once. Gives each stream's events, with their seconds since the start.

    It parses nothing until all have ended, so that the client does not limit the rate.
    """
    received: dict[socket.socket, list[tuple[float, bytes]]] = {}
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for _ in bodies:
            connection = stack.enter_context(socket.create_connection((HOST, route.port)))
            selector.register(connection, selectors.EVENT_READ, bytearray())
            received[connection] = []
        messages = [_message(route, body) for body in bodies]
        start = time.perf_counter()
        for connection, message in zip(received, messages, strict=True):
            connection.sendall(message)
        while selector.get_map():
            ready = selector.select(_PATIENCE)
            if not ready:
                raise TimeoutError(f"no stream has moved for {_PATIENCE} s")
            for key, _ in ready:
                data = key.fileobj.recv(1 << 16)
                received[key.fileobj].append((time.perf_counter() - start, data))
                key.data.extend(data)
                if not data or key.data.endswith(_LAST_CHUNK):
                    selector.unregister(key.fileobj)
    return [_timed_events(parts) for parts in received.values()]


def _message(route: Route, body: Json) -> bytes:
    content = json.dumps(body)
    lines = [
        f"POST {route.path} HTTP/1.1",
        f"Host: {HOST}:{route.port}",
        "Connection: close",
        "Content-Type: application/json",
        f"Content-Length: {len(content)}",
    ]
    return "\r\n".join([*lines, "", content]).encode()


def _timed_events(parts: list[tuple[float, bytes]]) -> list[tuple[float, Json]]:
    """An event's time is that of the read which brought its start."""
    whole = b""
    times: list[float] = []
    for seconds, data in parts:
        whole += data
        times += [seconds] * (whole.count(b"\n" + _EVENT) - len(times))
    response = HTTPResponse(SimpleNamespace(makefile=lambda mode: BufferedReader(BytesIO(whole))))
    response.begin()
    _require_success(response)
    parsed = list(events(response))
    return list(zip(times[: len(parsed)], parsed, strict=True))  # [DONE] has a time, too


def _require_success(response: HTTPResponse) -> None:
    if response.status != 200:
        raise RuntimeError(f"status {response.status}: {response.read().decode(errors='replace')}")


def _parse(data: bytes) -> Json:
    def refuse(constant: str) -> None:
        raise ValueError(f"a reply holds {constant}")

    reply = json.loads(data, parse_constant=refuse)
    if "error" in reply:
        raise RuntimeError(str(reply["error"]))
    return reply
