"""Which failures of a health check end the calls that are open."""

import asyncio

import pytest

from triton_lm.api.errors import RequestError, unavailable
from triton_lm.gateway import stub_watch
from triton_lm.gateway.observing.record import Record, current_record

DEAD = "Stub process 'tiny_0_0' is not healthy."
DRAINING = "Server not ready"


def run(monkeypatch, failures):
    """A call that ends by itself once every one of the checks has been made."""
    monkeypatch.setattr(stub_watch, "PROBE_SECONDS", 0)
    left = list(failures)

    async def main():
        ended = asyncio.Event()
        current_record.set(Record.of({}))

        async def check(model):
            if current_record.get(None):
                raise unavailable(f"{DEAD} The probe is in a client's trace")
            if not left:
                ended.set()
            elif failure := left.pop(0):
                raise unavailable(failure)

        return await stub_watch.StubWatch(check).unless_dead("tiny", ended.wait())

    return asyncio.run(main())


def test_a_dead_stub_ends_a_call(monkeypatch):
    with pytest.raises(RequestError, match="is not healthy"):
        run(monkeypatch, ["", DEAD, DEAD])


@pytest.mark.parametrize("failures", [[DEAD, "", DEAD], [DRAINING] * 3])
def test_a_stall_or_a_drain_does_not(monkeypatch, failures):
    assert run(monkeypatch, failures)
