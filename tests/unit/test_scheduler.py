"""The scheduler and page pool, driving a model of the cache that records what each slot holds."""

import random
from collections import Counter

import pytest

from triton_lm.scheduling.pages import PagePool
from triton_lm.scheduling.scheduler import MAX_SCORED, Scheduler
from triton_lm.scheduling.sequence import PAGE_SIZE, Sequence


def prompt(tokens, salt=b""):
    return Sequence(list(tokens), len(tokens) - 1, salt)


class Simulation:
    def __init__(self, pages, budget, most=8, keep_idle=True):
        self.scheduler = Scheduler(PagePool(pages, keep_idle), budget, most, paged=True)
        self.memory = {}  # (page, offset) -> the salt and prefix whose key is there

    def step(self, fail=False):
        scheduler = self.scheduler
        batch = scheduler.schedule()
        assert 0 < batch.num_tokens <= scheduler.budget
        users = Counter(page for sequence in scheduler.running for page in sequence.pages)
        assert all(scheduler.pool.users(page) == count for page, count in users.items())
        assert scheduler.pool.in_use == len(users) <= scheduler.pool.size
        if fail:
            scheduler.undo(batch)
            return []
        copied = {
            (to, i): self.memory.get((of, i)) for of, to in batch.copies for i in range(PAGE_SIZE)
        }
        self.memory |= copied

        def slots(sequence, start, end):
            tokens = sequence.tokens + sequence.drafts
            return {
                (sequence.pages[p // PAGE_SIZE], p % PAGE_SIZE): (sequence.salt, tokens[: p + 1])
                for p in range(start, end)
            }

        for chunk in batch.chunks:
            self.memory |= slots(chunk.sequence, chunk.start, chunk.end)
        for chunk in batch.chunks:
            sequence = chunk.sequence
            assert chunk.start <= sequence.next_logit, "wanted logits were skipped"
            assert slots(sequence, 0, chunk.end).items() <= self.memory.items()
            sequence.num_computed = min(chunk.end, len(sequence.tokens))
            sequence.next_logit = max(sequence.next_logit, sequence.num_computed)
            sequence.drafts = []
        return batch.chunks

    def run(self, sequence):
        """Returns how many of its tokens were computed."""
        self.scheduler.add(sequence)
        count = 0
        while not sequence.idle:
            count += sum(chunk.end - chunk.start for chunk in self.step())
        self.scheduler.remove(sequence)
        return count


@pytest.mark.parametrize("seed", range(60))
def test_every_sequence_reads_its_own_keys_and_finishes(seed):
    rng = random.Random(seed)
    simulation = Simulation(rng.randint(6, 20), rng.choice([1, 7, 40]), rng.randint(1, 8), seed % 3)
    scheduler = simulation.scheduler
    stems = [[rng.randrange(9) for _ in range(60)] for _ in range(2)]
    arriving = [
        prompt(rng.choice(stems)[: rng.randint(1, 60)], rng.choice([b"", b"x"])) for _ in range(12)
    ]
    arriving[0].next_logit = 0
    left = {}
    for _ in range(20_000):
        if arriving and (not left or rng.random() < 0.3):
            scheduler.add(new := arriving.pop())
            left[new] = rng.randint(1, 30)
        for sequence in [chunk.sequence for chunk in simulation.step(fail=rng.random() < 0.003)]:
            if not sequence.idle:
                continue
            left[sequence] -= 1
            if left[sequence] and rng.random() < 0.04:
                child = Sequence([*sequence.tokens, 9], sequence.next_logit, sequence.salt)
                left[child] = left[sequence]
                scheduler.fork(sequence, child)
            sequence.tokens.append(rng.randrange(2))
            sequence.drafts = [77] * rng.choice([0, 0, 3])
            if not left[sequence] or rng.random() < 0.01:
                scheduler.remove(sequence)
                del left[sequence]
        if not left and not arriving:
            break
    assert not left
    assert (scheduler.pool.in_use, scheduler.running, list(scheduler.waiting)) == (0, [], [])


def test_a_long_prompt_never_stalls_a_running_stream():
    simulation = Simulation(200, budget=32)
    simulation.scheduler.add(stream := prompt([1, 2]))
    simulation.step()
    simulation.scheduler.add(long := prompt(range(1024)))
    while not long.idle:
        stream.tokens.append(3)
        assert [chunk.sequence for chunk in simulation.step()] == [stream, long]


def test_scored_positions_are_bounded_in_each_step():
    simulation = Simulation(200, budget=2048)
    simulation.scheduler.add(scored := Sequence(list(range(1000)), next_logit=0))
    positions = []
    while not scored.idle:
        (chunk,) = simulation.step()
        assert chunk.end - chunk.start <= MAX_SCORED
        positions += range(chunk.start, chunk.end)
    assert positions == list(range(1000))


def test_prefixes_are_reused_within_a_salt_and_evicted_least_recently_used_first():
    simulation = Simulation(5, budget=64)
    a, b, c = ([n] * 33 for n in range(3))
    assert [simulation.run(prompt(tokens)) for tokens in (a, b, a, c, a, b)] == [
        33,
        33,
        1,
        33,
        1,
        33,
    ]
    assert simulation.run(prompt(b, salt=b"other")) == 33


def test_without_the_prefix_cache_nothing_is_kept_and_few_pages_are_touched():
    simulation = Simulation(1000, budget=64, keep_idle=False)
    assert [simulation.run(prompt([1] * 33)) for _ in range(3)] == [33] * 3
    assert {page for page, _ in simulation.memory} == {0, 1, 2}
