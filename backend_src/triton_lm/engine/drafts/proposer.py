"""What the engine needs of a source of drafts."""

from typing import NamedTuple, Protocol

from ..sequence import Sequence


class DraftRequest(NamedTuple):
    sequence: Sequence
    tokens: list[int]  # those that the host knows; for one sequence, they only grow
    most: int


class Proposer(Protocol):
    """Drafts never change the output: the model keeps only those that it would have chosen."""

    # Set by `propose`: whether its next drafts need the engine to wait for this step's tokens.
    needs_last_token: bool

    def propose(self, requests: list[DraftRequest]) -> list[list[int]]:
        """A draft for each request, which may be short or empty."""

    def learn(self, sequence: Sequence, accepted: int) -> None:
        """Hear how many tokens of a sequence's last draft were right."""
