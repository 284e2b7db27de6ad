"""Avoids a slow case of CPython, which maps memory for its frames 16 KB at a time.

It unmaps a piece as soon as its first frame returns. So a loop that happens to call across that
border makes two system calls each time, which can double the time of a test.
"""


def with_room(function, *arguments):
    """Calls it with 240 KB of one piece still free."""
    return function(*arguments)


# A frame of a little over 256 KB gets a piece of 512 KB.
with_room.__code__ = with_room.__code__.replace(co_stacksize=33_000)
