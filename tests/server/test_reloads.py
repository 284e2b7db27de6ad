"""Restamping a model that is in use. `python -m tests.soak --reloads 20` does it more often."""

from tests.support.reloading import reload_under_load


def test_two_explicit_reloads_lose_no_request_and_no_count(tmp_path):
    assert reload_under_load(tmp_path, 2, "explicit", forked=True)["gateway"] > 0


def test_a_reload_in_poll_mode_loses_no_request_and_no_count(tmp_path):
    assert reload_under_load(tmp_path, 1, "poll", forked=True)["gateway"] > 0
