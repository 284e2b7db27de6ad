"""The draft policy in a simulated engine, whose clock counts steps of the served model."""

import random
from math import prod

import pytest

from triton_lm.engine.drafts.policy import DraftPolicy, StepTimer


class Simulation:
    def __init__(self, forward_cost, sequences=1):
        self.now, self.forward_cost, self.sequences = 0.0, forward_cost, sequences
        self.timer = StepTimer(9, lambda: self.now)
        self.policy, self.rng = DraftPolicy(self.timer), random.Random(0)

    def speed(self, acceptance, tokens=2000, prompt=0):
        """Relative to no draft model, for one sequence of the batch; the others get no drafts."""
        policy, start, left = self.policy, self.now, tokens
        while left > 0:
            self.timer.stop(self.sequences)
            policy.catch_up_with_time()
            if prompt and policy.may_prefill(prompt, 1000):
                with policy.paying(prompt):
                    self.now += self.forward_cost * (1 + prompt * self.timer.token_cost)
                prompt = 0
            drafts = []
            while not prompt and len(drafts) < 8:
                if not policy.is_worth([prod(map(policy.chance, drafts))]):
                    break
                with policy.paying(1):
                    self.now += self.forward_cost
                drafts.append(self.rng.random())
            self.timer.start(len(drafts))
            self.now += 1 + len(drafts) * self.timer.token_cost
            accepted = next(
                (i for i in range(len(drafts)) if self.rng.random() > acceptance), len(drafts)
            )
            policy.learn(drafts, accepted)
            left -= 1 + accepted / self.sequences
        return (tokens - left) / (self.now - start)


@pytest.mark.parametrize("sequences", [1, 4])
@pytest.mark.parametrize("cost", [0.05, 0.2, 0.5, 1.5])
@pytest.mark.parametrize("acceptance", [0, 0.1, 0.3, 0.5, 0.8])
def test_it_never_costs_more_than_a_twentieth(acceptance, cost, sequences):
    assert Simulation(cost, sequences).speed(acceptance, 300) > 0.95


@pytest.mark.parametrize("prompt", [100, 1000, 10000])
def test_nor_do_prompts_with_short_answers(prompt):
    simulation = Simulation(0.2)
    speeds = [simulation.speed(0.8, 4, prompt) for _ in range(300)]
    assert len(speeds) / sum(1 / speed for speed in speeds) > 0.95


@pytest.mark.parametrize(("acceptance", "cost"), [(0.6, 0.1), (0.8, 0.2), (0.95, 0.1)])
def test_it_comes_near_the_best_fixed_length(acceptance, cost):
    each = cost + StepTimer(9).token_cost
    best = max(sum(acceptance**i for i in range(n + 1)) / (1 + n * each) for n in range(9))
    assert Simulation(cost).speed(acceptance) > 0.9 * best


def test_one_stall_does_not_end_the_drafts():
    simulation = Simulation(0.2)
    simulation.speed(0.9, 10)
    with simulation.policy.paying(1):
        simulation.now += 1000
    assert simulation.speed(0.9) > 1.6


def test_it_follows_a_change_in_the_text():
    simulation = Simulation(0.2)
    for _ in range(2):
        assert simulation.speed(0.9) > 1.6
        assert simulation.speed(0, 500) > 0.95
