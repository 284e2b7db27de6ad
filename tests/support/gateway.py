"""A gateway in the test's own process."""

from contextlib import contextmanager

from benchmarks.common import free_ports
from triton_lm.gateway.server import in_background


@contextmanager
def gateway_to(triton):
    """Yields its URL, on a free port of loopback."""
    (port,) = free_ports(1)
    with in_background(triton.target, "127.0.0.1", port):
        yield f"http://127.0.0.1:{port}"
