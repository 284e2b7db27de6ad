"""How calls share the batch and the cache, so that a large one holds up no other.

Among calls of one sequence each, these rules come down to first come, first served, except that a
short prompt may pass a longer one.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from .cache.manager import CacheManager
from .sequence import Sequence

_LARGE = 8  # a call is large if it holds over 1/8 of the slots or of the blocks


def by_call(sequences: Iterable[Sequence]) -> dict[int, list[Sequence]]:
    calls: dict[int, list[Sequence]] = {}
    for sequence in sequences:
        calls.setdefault(sequence.request.call_id, []).append(sequence)
    return calls


def count_by_call(sequences: Iterable[Sequence]) -> Counter[int]:
    return Counter([sequence.request.call_id for sequence in sequences])


def wanted_tokens(sequences: Iterable[Sequence]) -> int:
    return sum([sequence.num_to_compute for sequence in sequences])


def next_in_line(waiting: Collection[Sequence], num_active: Counter[int]) -> Sequence:
    """The first sequence of the calls that have the fewest active ones."""
    for sequence in waiting:
        if not num_active[sequence.request.call_id]:  # the usual case, which needs no search
            return sequence
    return min(waiting, key=lambda sequence: num_active[sequence.request.call_id])


def may_pass(sequence: Sequence, active: list[Sequence], num_active: Counter[int]) -> bool:
    """Whether it may start before the prompts that are being computed have finished.

    Prompts of one length take their turns: that answers them soonest on average, and lets a later
    one reuse the prefix that an earlier one has computed.
    """
    num_siblings = num_active[sequence.request.call_id]
    return not any(
        1 < len(other.tokens) - other.num_computed <= len(sequence.tokens)
        and num_active[other.request.call_id] <= num_siblings + 1
        for other in active
    )


def surplus(running: list[Sequence], keep: int, cache: CacheManager) -> Sequence | None:
    """Pick a sequence to preempt: the newest of the widest large call with over `keep`.

    Other calls are left alone, because a sequence that gives way must be computed again.
    """

    def is_large(call: list[Sequence]) -> bool:
        num_blocks = sum(
            len(sequence.block_table) + len(sequence.window_table) for sequence in call
        )
        return len(call) * _LARGE > cache.slots.size or num_blocks * _LARGE > cache.blocks.size

    large = [call for call in by_call(running).values() if len(call) > keep and is_large(call)]
    return max(large, key=len)[-1] if large else None
