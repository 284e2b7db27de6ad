"""How requests share the batch and the cache, so that a large one holds up no other.

Sequences with the same `group` belong to one request. Among requests of one sequence each, these
rules come down to first come, first served, except that a short prompt may pass a longer one.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable

from .sequence import Sequence

_LARGE = 8  # a request is large if it holds over 1/8 of the running sequences or of the blocks


def by_request(sequences: Iterable[Sequence]) -> dict[Hashable, list[Sequence]]:
    groups: dict[Hashable, list[Sequence]] = {}
    for sequence in sequences:
        groups.setdefault(sequence.group, []).append(sequence)
    return groups


def next_in_line(waiting: Collection[Sequence], active: Counter[Hashable]) -> Sequence:
    """The first sequence of the requests that have the fewest `active` ones."""
    for sequence in waiting:
        if not active[sequence.group]:  # the usual case, which needs no search
            return sequence
    return min(waiting, key=lambda sequence: active[sequence.group])


def may_pass(sequence: Sequence, running: list[Sequence], active: Counter[Hashable]) -> bool:
    """Whether it may start before the prompts that are being computed have finished.

    Prompts of one length take their turns: that answers them soonest on average, and lets a later
    one reuse the prefix that an earlier one has computed.
    """
    return not any(
        1 < len(other.tokens) - other.num_computed <= len(sequence.tokens)
        and active[other.group] <= active[sequence.group] + 1
        for other in running
    )


def surplus(
    running: list[Sequence], keep: int, max_sequences: int, num_blocks: int
) -> Sequence | None:
    """Pick a sequence to preempt: the newest of the widest large request with over `keep`.

    Other requests are left alone, because a sequence that gives way must be computed again.
    """
    large = [
        group
        for group in by_request(running).values()
        if len(group) > keep
        and (
            len(group) * _LARGE > max_sequences
            or sum(len(sequence.block_table) for sequence in group) * _LARGE > num_blocks
        )
    ]
    return max(large, key=len)[-1] if large else None


def wanted_tokens(sequences: Iterable[Sequence]) -> int:
    return sum([len(each.tokens) + len(each.drafts) - each.num_computed for each in sequences])
