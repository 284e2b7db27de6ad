import threading
from contextlib import closing

from triton_lm.serving.lanes import Lanes


def test_three_slow_guides_do_not_hold_up_another_of_their_size():
    release = threading.Event()
    with closing(Lanes()) as lanes:
        try:
            slow = [lanes.submit(release.wait, 1000, compiles=True) for _ in range(3)]
            assert lanes.submit(lambda: "done", 1000, compiles=True).result(30) == "done"
            assert not any(future.done() for future in slow)
        finally:
            release.set()
