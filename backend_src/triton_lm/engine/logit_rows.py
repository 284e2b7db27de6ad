"""What changes the scores of single logit rows before the draw: biases, bans and penalties."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..executor.step import Biases, Cells, Ints, Penalties, ints
from .sequence import Sequence

Array = NDArray[Any]


class LogitRow(NamedTuple):
    number: int  # among the step's rows
    sequence: Sequence
    position: int  # of the token after which it gives one

    @property
    def is_in_prompt(self) -> bool:
        return self.position < len(self.sequence.request.prompt) - 1

    @property
    def drafts(self) -> list[int]:
        """Those that this row takes to be right."""
        return self.sequence.drafts[: self.position + 1 - len(self.sequence.tokens)]


def numbers_of(rows: list[LogitRow]) -> Ints:
    return ints([row.number for row in rows])


def bias_input(rows: list[LogitRow]) -> Biases[Array] | None:
    entries: list[tuple[int, int, float]] = []
    for row in rows:
        request = row.sequence.request
        if not request.rules:
            continue
        recent = []
        if lookback := request.rules.lookback:
            start = max(0, len(request.prompt) - (lookback if request.has_prompt_ids else 0))
            recent = row.sequence.tokens[start:] + row.drafts
        biases = request.rules.biases(row.position + 1, recent, row.sequence.is_healing)
        entries += [(row.number, token_id, amount) for token_id, amount in biases]
    if not entries:
        return None
    numbers, token_ids, amounts = zip(*entries, strict=True)
    return Biases(ints(numbers), ints(token_ids), np.array(amounts, np.float32))


def forced_input(rows: list[LogitRow]) -> Cells[Array] | None:
    cells = [
        (row.number, token_id)
        for row in rows
        for token_id in row.sequence.request.forced(row.position + 1)
        if not row.sequence.is_healing
    ]
    return Cells(*map(ints, zip(*cells, strict=True))) if cells else None


def penalty_input(rows: list[LogitRow]) -> Penalties[Array] | None:
    """Sends only the tokens that the executor has not counted, so history costs nothing."""
    rows = [row for row in rows if row.sequence.request.penalties]
    if not rows:
        return None
    slots: list[int] = []
    cleared: list[int] = []
    amounts: list[float] = []
    # These three hold pairs, one after another.
    prompt_tokens: list[int] = []
    output_tokens: list[int] = []
    draft_tokens: list[int] = []
    for index, row in enumerate(rows):
        sequence = row.sequence
        request = sequence.request
        assert sequence.slot is not None and request.penalties
        slots.append(sequence.slot)
        amounts += request.penalties
        if not sequence.num_counted:
            cleared.append(sequence.slot)
            for token_id in set(request.prompt) if request.has_prompt_ids else ():
                prompt_tokens += sequence.slot, token_id
            sequence.num_counted = len(request.prompt)
        for token_id in sequence.tokens[sequence.num_counted :]:
            output_tokens += sequence.slot, token_id
        sequence.num_counted = len(sequence.tokens)
        for token_id in row.drafts:
            draft_tokens += index, token_id
    repetition, presence, frequency = np.array(amounts, np.float32).reshape(-1, 3).T.copy()
    return Penalties(
        rows=numbers_of(rows),
        slots=ints(slots),
        repetition=repetition,
        presence=presence,
        frequency=frequency,
        cleared_states=ints(cleared),
        prompt_tokens=ints(prompt_tokens).reshape(-1, 2),
        output_tokens=ints(output_tokens).reshape(-1, 2),
        draft_tokens=ints(draft_tokens).reshape(-1, 2),
    )
