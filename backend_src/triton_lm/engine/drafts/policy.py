"""Decides when a draft model is worth its time. Costs are in steps of the served model."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median

# The draft model makes up this many tokens in a decode step. More than that are a prompt.
MOST_LAG = 16
# Drafting has a balance. It pays for what it takes and gets what it saves, plus this share of each
# step, and it stops at zero. So over time, a useless draft model costs no more than this share.
_ALLOWANCE = 0.025
_FIRST_BALANCE = 4.0
_MOST_BALANCE = 64.0  # which is also the most that a prompt may cost the draft model
# A second balance leaves prompts out and holds less, so old gains cannot pay for many bad drafts.
_MOST_RECENT = 8.0
_SAVING_PER_TOKEN = 0.25  # what a good draft model saves, for weighing a prompt against its answer
_CHEAP_STEP = 1.5  # what a step of `cheap_tokens` costs, where a step of one token costs 1
_LEARNING = 0.06  # the weight of the newest token in an acceptance rate
_FORGETTING = 0.002  # the share of an estimate that fades in each step with no draft
# The acceptance to expect of a token to which the draft model gives 0 to 20%, 20 to 40%, and so on.
_FIRST_CHANCES = (0.3, 0.4, 0.55, 0.7, 0.9)


class StepTimer:
    """Measures what a decode step of the served model takes without drafts, host time included."""

    def __init__(self, cheap_tokens: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self.token_cost = (_CHEAP_STEP - 1) / cheap_tokens
        self.steps = 0
        self.num_sequences = 1
        self._recent: deque[float] = deque(maxlen=7)
        self._running: tuple[float, int] | None = None  # its start, and its number of drafts

    @property
    def seconds(self) -> float:
        """Zero until a step has been timed."""
        return median(self._recent) if self._recent else 0

    def start(self, num_drafts: int) -> None:
        self._running = self.clock(), num_drafts

    def stop(self, num_sequences: int) -> None:
        """With no sequences left, the engine may have been idle since the step ended."""
        if self._running and num_sequences:
            start, num_drafts = self._running
            self._recent.append((self.clock() - start) / (1 + num_drafts * self.token_cost))
            self.steps += 1
        self._running = None
        self.num_sequences = max(1, num_sequences)


class _Cost:
    """An estimate that falls quickly and rises slowly, since a stall says little about the next."""

    def __init__(self, guess: float) -> None:
        self.steps = guess

    def learn(self, steps: float) -> None:
        self.steps += (0.5 if steps < self.steps else 0.15) * (
            min(steps, 4 * self.steps) - self.steps
        )


class DraftPolicy:
    def __init__(self, timer: StepTimer) -> None:
        self._timer = timer
        self._paid_steps = 0
        self._balance = self._recent = _FIRST_BALANCE
        self.forward_cost = _Cost(0.25)  # of one decode step of the draft model
        self._prompt_token_cost = _Cost(0.25 * timer.token_cost)
        self._acceptance = 0.8
        self._by_confidence = list(_FIRST_CHANCES)

    def catch_up_with_time(self) -> None:
        """Call it before each round of drafts. Bad estimates fade, as only drafts can mend them."""
        steps = self._timer.steps - self._paid_steps
        self._paid_steps = self._timer.steps
        self._earn(steps * _ALLOWANCE)
        fading = min(0.5, steps * _FORGETTING)
        self._prompt_token_cost.steps *= 1 - fading / 10
        if not self.is_worth([1]):
            self._acceptance += (1 - self._acceptance) * fading
            self.forward_cost.steps *= 1 - fading

    def is_worth(self, survivals: list[float]) -> bool:
        """Whether to draft one more token for some sequences, given each draft's chance so far.

        A right token saves one sequence a step, which is only its share of a whole batch's step.
        """
        saving = sum(survivals) * self._acceptance / self._timer.num_sequences
        cost = self.forward_cost.steps + len(survivals) * self._timer.token_cost
        return min(self._timer.seconds, self._balance, self._recent) > 0 and saving > cost

    def may_prefill(self, num_tokens: int, tokens_left: int) -> bool:
        """Whether to compute these tokens, for the sake of an answer with `tokens_left` to go."""
        cost = num_tokens * self._prompt_token_cost.steps
        saving = tokens_left * _SAVING_PER_TOKEN / self._timer.num_sequences
        return self.is_worth([1]) and cost < min(self._balance, saving)

    def chance(self, probability: float) -> float:
        """That a token is accepted, if the draft model gave it this probability."""
        return self._by_confidence[_level(probability)]

    @contextmanager
    def paying(self, num_tokens: int) -> Iterator[None]:
        """Charge the draft model's step that runs inside, whose longest chunk has this size."""
        start = self._timer.clock()
        yield
        steps = (self._timer.clock() - start) / self._timer.seconds
        # Debt has a floor, or one stall of the machine would stop drafts for minutes.
        self._balance = max(-_FIRST_BALANCE, self._balance - steps)
        if num_tokens > MOST_LAG:
            self._prompt_token_cost.learn(steps / num_tokens)
        else:
            self._recent = max(-_FIRST_BALANCE, self._recent - steps)
        if num_tokens <= 2:
            self.forward_cost.learn(steps)

    def learn(self, probabilities: list[float], accepted: int) -> None:
        """Hear how many tokens of a draft were right. Those after a wrong one show nothing."""
        timer = self._timer
        self._earn(accepted / timer.num_sequences - len(probabilities) * timer.token_cost)
        for index, level in enumerate(map(_level, probabilities[: accepted + 1])):
            is_right = index < accepted
            self._acceptance += _LEARNING * (is_right - self._acceptance)
            self._by_confidence[level] += _LEARNING * (is_right - self._by_confidence[level])

    def _earn(self, steps: float) -> None:
        self._balance = min(_MOST_BALANCE, self._balance + steps)
        self._recent = min(_MOST_RECENT, self._recent + steps)


def _level(probability: float) -> int:
    return min(int(probability * len(_FIRST_CHANCES)), len(_FIRST_CHANCES) - 1)
