"""The thread count beside other processes, on simulated machines and made-up counters."""

import os
import threading
from statistics import mean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_lm.kernels.cpu import usage
from triton_lm.kernels.cpu.share import WINDOW_SECONDS, Share
from triton_lm.kernels.cpu.usage import Window, read_usage

SECOND = round(1 / WINDOW_SECONDS)  # in windows


def window(cores, ours, others):
    """What a scheduler that is fair to each thread gives a team, among other busy threads."""
    running = min(1, cores / (ours + others))
    idle = max(0, cores - ours - others)
    return Window(WINDOW_SECONDS, ours * running + idle, ours * (1 - running) * WINDOW_SECONDS)


def run(share, cores, neighbours):
    """The cores that work in each window, given its busy neighbours. A crowded team does none."""
    working = []
    for others in neighbours:
        working.append(share.threads if share.threads + others <= cores else 0)
        share.update(window(cores, share.threads, others))
    return working


@pytest.mark.parametrize(("cores", "limit", "others"), [(2, 2, 0), (64, 64, 0), (16, 4, 12)])
def test_with_cores_to_itself_it_keeps_every_thread(cores, limit, others):
    assert set(run(Share(limit), cores, [others] * 60 * SECOND)) == {limit}


@pytest.mark.parametrize(("cores", "others"), [(2, 1), (4, 1), (4, 2), (16, 1), (16, 5), (64, 3)])
def test_it_leaves_busy_neighbours_their_cores_and_takes_them_back(cores, others):
    share = Share(cores)
    working = run(share, cores, [others] * 60 * SECOND)
    assert working[2] == cores - others
    assert mean(working) > 0.95 * (cores - others)
    assert run(share, cores, [0] * (SECOND // 2))[-1] == cores


@pytest.mark.parametrize("cores", [2, 8])
@pytest.mark.parametrize("busy", [1, 3, 10, 50])
@pytest.mark.parametrize("asleep", [1, 3, 10, 50])
def test_a_neighbour_that_comes_and_goes_is_hardly_worse_than_one_that_stays(cores, busy, asleep):
    neighbours = ([1] * busy + [0] * asleep) * (120 * SECOND // (busy + asleep))
    assert mean(run(Share(cores), cores, neighbours)) > 0.9 * (cores - 1)


@pytest.mark.parametrize(("cores", "models"), [(2, 2), (4, 2), (16, 2), (64, 2), (12, 3)])
def test_models_come_to_share_evenly_although_one_had_every_core(cores, models):
    shares = [Share(cores) for _ in range(models)]
    for late in shares[1:]:
        late.update(Window(WINDOW_SECONDS, 0, WINDOW_SECONDS))
    history = []
    for _ in range(120 * SECOND):
        counts = [share.threads for share in shares]
        history.append(counts if sum(counts) <= cores else [0] * models)
        for share in shares:
            share.update(window(cores, share.threads, sum(counts) - share.threads))
    for working in zip(*history, strict=True):
        assert mean(working) > 0.8 * cores / models


def test_a_neighbour_of_low_priority_does_not_keep_the_cores_that_we_once_left():
    share = Share(8)
    share.update(window(8, 8, 100))
    assert share.threads == 1
    for _ in range(40 * SECOND):  # it fills every core that we leave
        share.update(Window(WINDOW_SECONDS, free_cores=share.threads, waited=0.001))
    assert share.threads == 8


@pytest.mark.parametrize(
    "seen",
    [
        pytest.param(Window(0.1, free_cores=1.7, waited=0.03), id="a streaming client"),
        pytest.param(Window(0.1, free_cores=2, waited=0.05), id="a quota pauses all threads"),
        pytest.param(Window(2, free_cores=0.3, waited=0.03), id="others ran between two requests"),
    ],
)
def test_waits_that_fewer_threads_would_not_repay_change_nothing(seen):
    share = Share(2)
    share.update(seen)
    assert share.threads == 2


WINDOWS = st.builds(Window, st.floats(0.1, 1e4), st.floats(-1, 300), st.floats(0, 100))


@given(st.integers(1, 128), st.lists(WINDOWS, max_size=30))
def test_the_count_stays_between_one_and_the_limit(limit, windows):
    share = Share(limit)
    for seen in windows * 10:
        share.update(seen)
        assert 1 <= share.threads <= limit


def write_proc(root, cores, threads):
    """`cores` has each one's idle, iowait and stolen seconds; `threads` run and wait seconds."""
    lines = ["cpu  9 9 9 9 9 9 9 9 0 0"]
    for core, seconds in enumerate(cores):
        idle, iowait, steal = (round(part * os.sysconf("SC_CLK_TCK")) for part in seconds)
        lines.append(f"cpu{core} 7 7 7 {idle} {iowait} 7 7 {steal} 0 0")
    for thread, (ran, waited) in threads.items():
        folder = root / f"self/task/{thread}"
        folder.mkdir(parents=True)
        (folder / "schedstat").write_text(f"{round(ran * 1e9)} {round(waited * 1e9)} 5\n")
    (root / "self/task/999999999").mkdir()  # it ended while we were reading
    (root / "stat").write_text("\n".join([*lines, "intr 1 2 3\n"]))
    return root


def test_a_window_counts_only_our_cores_and_our_team(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 2})
    monkeypatch.setattr(usage.time, "monotonic", iter([10, 12]).__next__)
    done = threading.Event()
    tokenizer = threading.Thread(target=done.wait)
    tokenizer.start()
    us, other, ended, started = threading.get_native_id(), tokenizer.native_id, 10**8, 10**8 + 1
    cores = [(1, 1, 1)] * 3
    threads = {us: (5, 1), other: (0, 0), ended: (9, 9)}
    before = read_usage(write_proc(tmp_path / "before", cores, threads))
    cores = [(1.2, 1.1, 1), (3, 1, 1), (1, 1, 1.1)]
    threads = {us: (7, 1.25), other: (1, 1), started: (0.6, 0.5)}
    after = read_usage(write_proc(tmp_path / "after", cores, threads))
    monkeypatch.undo()
    done.set()
    seen = after.since(before)
    assert (seen.seconds, seen.free_cores, seen.waited) == pytest.approx((2, 1.5, 0.75))


def test_this_machine_has_the_counters():
    reading = read_usage()
    assert reading.unused.keys() == os.sched_getaffinity(0)
    assert reading.ran[threading.get_native_id()] > 0


def test_without_the_counters_it_keeps_every_thread(tmp_path):
    before = read_usage(tmp_path)
    share = Share(4)
    share.update(read_usage(tmp_path).since(before))
    assert share.threads == 4
