"""Three short mixes of `python -m tests.soak`, on one server."""

import pytest

from tests.soak import soak, soak_server


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with soak_server(tmp_path_factory.mktemp("soak")) as client:
        yield client


def test_a_short_soak(served):
    report = soak(served, requests=500, clients=200)
    assert min(report["cancelled"], report["invalid"]) > 35


def test_a_forwarding_model_survives_a_storm_of_cancellations(served):
    report = soak(served, requests=600, clients=200, cancelled=0.55, invalid=0.2, forwarded=1)
    assert (report["cancelled"] >= 300, report["invalid"] >= 100) == (True, True)


def test_streams_that_outrun_the_sending_hold_up_nobody(served):
    report = soak(served, requests=350, clients=200, cancelled=0.5, forwarded=0)
    assert report["cancelled"] > 150
