"""The scheduler and page pool, driving a model of the cache that records what each slot holds."""

import random
from collections import Counter

import pytest

from triton_lm.scheduling.pages import PagePool
from triton_lm.scheduling.scheduler import MAX_SCORED, Scheduler
from triton_lm.scheduling.sequence import PAGE_SIZE, Sequence


def prompt(tokens, salt=b"", **more):
    return Sequence(list(tokens), len(tokens) - 1, salt, **more)


class Simulation:
    def __init__(self, pages, budget, most=8, keep_idle=True):
        self.scheduler = Scheduler(PagePool(pages, keep_idle), budget, most, paged=True)
        self.most = most
        self.memory = {}  # (page, offset) -> the salt and prefix whose key is there

    def step(self, fail=False):
        scheduler = self.scheduler
        batch = scheduler.schedule()
        assert 0 < batch.num_tokens <= scheduler.budget
        assert len(scheduler.running) <= self.most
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


@pytest.mark.parametrize("seed", range(120))
def test_every_sequence_reads_its_own_keys_and_finishes(seed):
    rng = random.Random(seed)
    simulation = Simulation(rng.randint(6, 20), rng.choice([1, 7, 40]), rng.randint(1, 8), seed % 3)
    scheduler = simulation.scheduler
    stems = [[rng.randrange(9) for _ in range(60)] for _ in range(2)]
    arriving = [
        prompt(
            rng.choice(stems)[: rng.randint(1, 60)],
            rng.choice([b"", b"x"]),
            group=rng.randrange(rng.choice([2, 99])),
        )
        for _ in range(12)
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
                children = [prompt([*sequence.tokens, token], sequence.salt) for token in (8, 9)]
                left |= dict.fromkeys(children, left.pop(sequence))
                for child in children:
                    child.group = sequence.group
                scheduler.branch([sequence], [(sequence, child) for child in children])
                continue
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


def decode(simulation):
    """One step, after which every sequence that got its logits has a next token."""
    chunks = simulation.step()
    for chunk in chunks:
        if chunk.sequence.idle:
            chunk.sequence.tokens.append(3)
    return chunks


@pytest.mark.parametrize(
    ("pages", "budget", "most", "requests", "rows", "length"),
    [
        pytest.param(999, 64, 64, 1, 64, 5, id="every slot and token"),
        pytest.param(999, 64, 4, 1, 64, 5, id="every slot"),
        pytest.param(999, 64, 64, 2, 32, 5, id="two requests"),
        pytest.param(24, 64, 64, 1, 64, 20, id="every page"),
        pytest.param(999, 64, 64, 1, 16, 900, id="many long prompts"),
        pytest.param(999, 64, 64, 1, 1, 2000, id="one long prompt"),
    ],
)
def test_a_small_request_starts_within_a_few_steps_of_large_ones_and_keeps_going(
    pages, budget, most, requests, rows, length
):
    simulation = Simulation(pages, budget, most)
    for row in range(requests * rows):
        simulation.scheduler.add(prompt([row] * length, group=row // rows))
    for _ in range(12):
        decode(simulation)
    simulation.scheduler.add(small := prompt(range(40)))
    for _ in range(3):
        decode(simulation)
    started = len(small.tokens)
    assert started > 40
    for _ in range(10):
        decode(simulation)
    assert len(small.tokens) == started + 10


def test_two_wide_requests_come_to_share_the_slots_evenly():
    simulation = Simulation(999, budget=64, most=16)
    for group in "ab":
        for _ in range(16):
            simulation.scheduler.add(prompt([1], group=group))
        for _ in range(10):
            decode(simulation)
    assert Counter(each.group for each in simulation.scheduler.running) == {"a": 8, "b": 8}
    assert simulation.scheduler.preemptions == 0  # which would blame the size of the cache


def test_prompts_of_one_length_are_served_in_order_and_compute_their_prefix_once():
    simulation = Simulation(999, budget=32)
    prompts = [prompt([*range(160), last]) for last in range(4)]
    for each in prompts:
        simulation.scheduler.add(each)
    chunks = []
    while not all(each.idle for each in prompts):
        chunks += simulation.step()
    assert [chunk.sequence for chunk in chunks if chunk.end == 161] == prompts
    assert sum(chunk.num_tokens for chunk in chunks) == 160 + 4


@pytest.mark.parametrize("seed", range(20))
def test_whole_prompts_keep_to_the_budget_or_run_alone_and_streams_go_on(seed):
    rng, scheduler = random.Random(seed), Scheduler(PagePool(999, False), 16, 8, paged=False)
    scheduler.add(stream := prompt([1]))
    left = [
        prompt([0] * rng.choice([1, 2, 30]), encoder_tokens=[5] * rng.choice([0, 3, 14, 120]))
        for _ in range(30)
    ]
    for each in left:
        scheduler.add(each)
    stalled = 0
    while left:
        chunks = scheduler.schedule().chunks
        encoded = sum(len(c.sequence.encoder_tokens) for c in chunks if c.start == 0)
        assert encoded + sum(len(c.tokens) for c in chunks) <= 16 or len(chunks) == 1
        stalled += 1
        for chunk in chunks:
            assert chunk.end == len(chunk.sequence.tokens)
            if chunk.sequence is stream:
                stream.num_computed = stream.next_logit = chunk.end
                stream.tokens.append(1)
                stalled = 0
            else:
                scheduler.remove(chunk.sequence)
                left.remove(chunk.sequence)
        assert stalled <= 1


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
