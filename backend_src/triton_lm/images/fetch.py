"""Fetches an image's file, from the hosts that the model's settings name and from no other."""

import asyncio
import ssl
from contextlib import aclosing
from functools import cache

import httpx2

from ..api.errors import RequestError, brief
from ..api.hosts import USUAL_PORTS, parse_hosts
from ..api.images import MAX_IMAGE_BYTES
from .files import too_many_bytes

MAX_SECONDS = 20  # for one image, with its redirects and its wait for a turn
MAX_REDIRECTS = 5
MAX_AT_ONCE = 16
_HEADERS = {
    "Accept": "image/png, image/jpeg, image/webp, image/gif",
    "Accept-Encoding": "identity",
    "User-Agent": "triton-lm",
}


async def fetch_image(field: str, url: str, hosts: str) -> bytes:
    """`hosts` is the setting `image_hosts`.

    An error names at most the URL's host and port, since the rest may hold a secret. It never
    quotes httpx, which quotes URLs and responses.
    """
    if not hosts:
        problem = "this model fetches no URL; send a data: URL, or stamp it with --image-hosts"
        raise RequestError(field, problem)
    try:
        target = httpx2.URL(url)
        _check_url(field, target, hosts, "the URL")
        return await asyncio.wait_for(_fetch(field, target, hosts), MAX_SECONDS)
    except asyncio.TimeoutError:
        problem = f"the image did not arrive within the limit of {MAX_SECONDS} seconds"
    except httpx2.ConnectError as error:
        is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
        cause = "has a certificate that is not trusted" if is_untrusted else "cannot be reached"
        problem = f"the image's host {cause}"
    except (httpx2.HTTPError, OSError):
        problem = "the image's host sent a response that is broken or cut short"
    except (httpx2.InvalidURL, ValueError):
        problem = "the URL, or one that it redirects to, is not valid"
    raise RequestError(field, problem)


def _check_url(field: str, url: httpx2.URL, hosts: str, subject: str) -> None:
    """Checks the very object that is then requested, so no two parsers can disagree on its host."""
    if url.scheme not in USUAL_PORTS:
        raise RequestError(field, f"{subject} must start with http:// or https://")
    if url.userinfo:
        raise RequestError(field, f"{subject} must have no user name or password")
    name = url.raw_host.decode().lower()
    port = USUAL_PORTS[url.scheme] if url.port is None else url.port
    if not any(host.allows(url.scheme, name, port) for host in parse_hosts(hosts)):
        place = brief(url.netloc.decode())
        raise RequestError(field, f"{subject} is at {place}, which --image-hosts does not name")


async def _fetch(field: str, url: httpx2.URL, hosts: str) -> bytes:
    async with _turns(asyncio.get_running_loop()):
        # Unlike a client, a bare transport knows no cookie, netrc or proxy, and logs no URL.
        transport = httpx2.AsyncHTTPTransport(verify=await asyncio.to_thread(_tls_context))
        async with transport:
            for _ in range(1 + MAX_REDIRECTS):
                request = httpx2.Request("GET", url, headers=_HEADERS)
                async with aclosing(await transport.handle_async_request(request)) as response:
                    if not response.has_redirect_location:
                        return await _read(field, response)
                url = url.join(response.headers["Location"])
                _check_url(field, url, hosts, "the target of the URL's redirect")
    raise RequestError(field, f"the URL redirects more than the limit of {MAX_REDIRECTS} times")


async def _read(field: str, response: httpx2.Response) -> bytes:
    if response.status_code != 200:
        raise RequestError(field, f"the image's host answered with status {response.status_code}")
    # Object stores send a file as it was uploaded, whatever is asked for. Encodings within one
    # another could keep the loop busy without giving a byte.
    if response.headers.get("Content-Encoding", "").lower() not in ("", "identity", "gzip"):
        raise RequestError(field, "the image's host used a Content-Encoding other than gzip")
    if int(response.headers.get("Content-Length", 0)) > MAX_IMAGE_BYTES:
        raise too_many_bytes(field)
    data = bytearray()
    async with aclosing(response.aiter_bytes()) as chunks:  # decoded, a MiB at most
        async for chunk in chunks:
            data += chunk
            if len(data) > MAX_IMAGE_BYTES:
                raise too_many_bytes(field)
    return bytes(data)


@cache
def _turns(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """A semaphore works in one loop only."""
    return asyncio.Semaphore(MAX_AT_ONCE)


@cache
def _tls_context() -> ssl.SSLContext:
    """Reads the system's authorities, or SSL_CERT_FILE, once. httpx would for each connection."""
    return ssl.create_default_context()
