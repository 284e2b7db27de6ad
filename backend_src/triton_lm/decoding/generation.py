"""A sequence together with everything that decides its next token."""

import copy
import secrets
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ..scheduling.sequence import Sequence
from ..text.completion import Completion
from ..text.planning import Plan
from ..text.vocabulary import Vocabulary
from .drafts import Drafter


@dataclass(eq=False, kw_only=True)
class Generation(Sequence):
    plan: Plan
    index: int  # among the request's sequences
    completion: Completion
    guide: Any = None  # a guides.Guide that has seen the generated tokens
    drafter: Drafter = field(default_factory=Drafter)
    score: float = 0.0  # a beam's total, after penalties

    def fork(self) -> "Generation":
        """A twin that has no pages yet."""
        twin = copy.copy(self)
        twin.tokens, twin.completion = list(self.tokens), self.completion.fork()
        twin.pages, twin.hashes, twin.num_computed, twin.state = [], [], 0, None
        twin.slots = 1
        return twin


def start(
    plan: Plan, vocabulary: Vocabulary, prefix_cache: bool, group: Hashable = None
) -> list[Generation]:
    """A request's first sequences. Beam search starts from one and forks."""
    request = plan.request
    # Without the prefix cache, a salt of its own still lets a request's sequences share the prompt.
    salt = request.cache_salt.encode() if prefix_cache else secrets.token_bytes(16)
    return [
        Generation(
            tokens=list(plan.prompt),
            next_logit=0 if plan.score_prompt else len(plan.prompt) - 1,
            salt=salt,
            encoder_tokens=plan.encoder_prompt,
            group=group or plan,
            slots=request.beam_width,
            plan=plan,
            index=index,
            completion=Completion(plan, vocabulary),
            guide=plan.guide and plan.guide.copy(),
        )
        for index in range(request.num_outputs if request.beam_width == 1 else 1)
    ]
