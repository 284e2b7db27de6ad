"""The scheduler and block manager, on a model of the cache that records what each slot holds."""

import random
from collections import Counter

import pytest

from triton_lm.api.settings import MAX_SCORED
from triton_lm.engine.cache.manager import CacheManager
from triton_lm.engine.request import EngineRequest
from triton_lm.engine.scheduler import Scheduler
from triton_lm.engine.sequence import Sequence
from triton_lm.executor import cache_spec
from triton_lm.executor.cache_spec import CacheConfig, OpaqueSpec, PagedSpec, RecurrentSpec
from triton_lm.executor.runners.layout import lay_out
from triton_lm.executor.step import ForwardInput
from triton_lm.kernels.blocks import BLOCK_SIZE


def prompt(tokens, salt=b"", group=None, encoder_tokens=(), **more):
    """Sequences with the same `group` belong to one call."""
    call_id = object() if group is None else group
    request = EngineRequest(list(tokens), 99, call_id=call_id, encoder_prompt=list(encoder_tokens))
    return Sequence(request, list(tokens), len(tokens) - 1, salt=salt, **more)


def scheduler_for(cache, budget, most, prefix_cache):
    return Scheduler(CacheManager(cache, most, prefix_cache), budget)


class Simulation:
    def __init__(self, blocks, budget, most=8, prefix_cache=True, snapshots=None, windows=(0,)):
        """With a number of `snapshots`, the model is a hybrid. Each of `windows` is a group's."""
        specs = [PagedSpec("cpu", 1, 0, window, group) for group, window in enumerate(windows)]
        cache = CacheConfig(tuple(specs), blocks)
        self.windows = windows
        if snapshots is not None:
            cache = CacheConfig((*cache.specs, RecurrentSpec("cpu", 0, 1)), blocks, most, snapshots)
        self.is_hybrid, self.snapshots = snapshots is not None, {}  # each holds a state
        self.scheduler, self.most = scheduler_for(cache, budget, most, prefix_cache), most
        self.memory = {}  # (block, offset) -> the salt and prefix whose key is there
        self.states = {}  # slot -> the tokens that its sequence has computed, and their drafts

    def step(self, fail=False):
        """The step's chunks, by sequence."""
        scheduler = self.scheduler
        wanted = {each: each.next_logit for each in (*scheduler.running, *scheduler.waiting)}
        batch = scheduler.schedule()
        assert 0 < batch.num_tokens <= scheduler.budget
        assert len({each.slot for each in scheduler.running}) == len(scheduler.running)
        assert all(each.slot < self.most for each in scheduler.running)
        tables = (sequence.block_table + sequence.window_table for sequence in scheduler.running)
        users = Counter(block for table in tables for block in table)
        assert all(scheduler.cache.blocks.users[block] == count for block, count in users.items())
        assert scheduler.cache.blocks.in_use == len(users) <= scheduler.cache.blocks.size
        if fail:
            scheduler.undo([batch])
            assert all(each.next_logit == wanted[each] for each in batch.chunks)
            return {}
        self.memory |= {
            (to, i): self.memory.get((of, i))
            for copies in batch.block_copies.values()
            for of, to in copies
            for i in range(BLOCK_SIZE)
        }
        copied = {to: self.states[of] for of, to in batch.state_copies.values()}
        self.states = {
            i: it for i, it in self.states.items() if i not in batch.freed_states
        } | copied
        self.states |= {to: self.snapshots[of] for of, to in batch.snapshot_loads.values()}
        self.snapshots |= {to: self.states[of] for to, of in batch.snapshot_saves.items()}

        layout = lay_out(ForwardInput.of(batch.chunks.values()), len(self.windows))

        def slots(row, sequence, chunk, with_earlier):
            """What its chunk writes, or all that it reads."""
            tokens = sequence.tokens + sequence.drafts
            result = {}
            for group, window in enumerate(self.windows):
                earliest = max(0, chunk.start + 1 - window) if window else 0
                for p in range(earliest if with_earlier else chunk.start, chunk.end):
                    block = layout.block_tables[layout.table_starts[group, row] + p // BLOCK_SIZE]
                    result[block, p % BLOCK_SIZE] = group, sequence.salt, tokens[: p + 1]
            return result

        for row, (sequence, chunk) in enumerate(batch.chunks.items()):
            self.memory |= slots(row, sequence, chunk, with_earlier=False)
        for row, (sequence, chunk) in enumerate(batch.chunks.items()):
            assert chunk.start <= wanted[sequence], "wanted logits were skipped"
            assert chunk.logit_positions == range(wanted[sequence], chunk.end)
            assert chunk.token_ids == (sequence.tokens + sequence.drafts)[chunk.start : chunk.end]
            assert slots(row, sequence, chunk, with_earlier=True).items() <= self.memory.items()
            before = sequence.tokens[: chunk.start]
            settled, drafts = self.states.get(chunk.slot, ([] if self.is_hybrid else before, []))
            assert settled + drafts[: chunk.num_accepted] == before
            assert chunk.num_drafts == len(sequence.drafts)
            self.states[chunk.slot] = sequence.tokens[: chunk.end], sequence.drafts
            sequence.drafts = []
        assert self.states.keys() <= {each.slot for each in scheduler.running}
        return batch.chunks

    def run(self, sequence):
        """Returns how many of its tokens were computed."""
        self.scheduler.add(sequence)
        count = 0
        while not sequence.awaits_token:
            count += sum(chunk.cost for chunk in self.step().values())
        self.scheduler.remove(sequence)
        return count


@pytest.mark.parametrize("seed", range(200))
def test_every_sequence_reads_its_own_keys_and_state_and_finishes(seed):
    rng, snapshots = random.Random(seed), None if seed < 120 else (0, 1, 2, 9)[seed % 4]
    sizes = rng.randint(6, 20), rng.choice([1, 7, 40]), rng.randint(1, 8)
    run_traffic(Simulation(*sizes, seed % 3, snapshots), rng)


@pytest.mark.parametrize("seed", range(120))
def test_so_does_every_sequence_with_sliding_windows(seed, monkeypatch):
    monkeypatch.setattr(cache_spec, "_LEAST_CHUNK", 4)  # so that short sequences outgrow a span
    rng = random.Random(seed)
    window = rng.choice([1, 5, 16, 17, 28])
    windows = rng.choice([(0, window), (0, window, window, window), (window,), (window, window)])
    least = 6 * windows.count(0) + 3 * windows.count(window)  # for one sequence alone
    sizes = least + rng.choice([0, 1, 5, 30]), rng.choice([1, 7, 40, 99]), rng.randint(1, 8)
    snapshots = None if seed < 90 else (0, 1, 2, 9)[seed % 4]
    run_traffic(Simulation(*sizes, seed % 3, snapshots, windows), rng)


def run_traffic(simulation, rng):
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
        for sequence in simulation.step(fail=rng.random() < 0.003):
            if not sequence.awaits_token:
                continue
            left[sequence] -= 1
            _, drafts = simulation.states[sequence.slot]
            accepted = drafts[: rng.randint(0, len(drafts))] if len(sequence.tokens) < 85 else []
            sequence.tokens += accepted
            sequence.next_logit += len(accepted)
            sequence.num_computed += len(accepted)
            left[sequence] = max(0, left[sequence] - len(accepted))
            if left[sequence] and rng.random() < 0.04:
                child = sequence.fork()
                scheduler.fork(sequence, child)
                child.tokens.append(8)
                left[child] = left[sequence]
            sequence.tokens.append(rng.randrange(2))
            sequence.drafts = rng.choices(range(2), k=rng.choice([0, 0, 3]))
            if not left[sequence] or rng.random() < 0.01:
                scheduler.remove(sequence)
                del left[sequence]
        if not left and not arriving:
            break
    assert not left
    assert (scheduler.cache.blocks.in_use, scheduler.running, list(scheduler.waiting)) == (
        0,
        [],
        [],
    )


def test_a_long_prompt_never_stalls_a_running_stream():
    simulation = Simulation(200, budget=32)
    simulation.scheduler.add(stream := prompt([1, 2]))
    simulation.step()
    simulation.scheduler.add(long := prompt(range(1024)))
    while not long.awaits_token:
        stream.tokens.append(3)
        assert [*simulation.step()] == [stream, long]


def decode(simulation):
    """One step, after which every sequence that got its logits has a next token."""
    for sequence in simulation.step():
        if sequence.awaits_token:
            sequence.tokens.append(3)


@pytest.mark.parametrize(
    ("blocks", "budget", "most", "requests", "rows", "length"),
    [
        pytest.param(999, 64, 64, 1, 64, 5, id="every slot and token"),
        pytest.param(999, 64, 4, 1, 64, 5, id="every slot"),
        pytest.param(999, 64, 64, 2, 32, 5, id="two requests"),
        pytest.param(24, 64, 64, 1, 64, 20, id="every block"),
        pytest.param(999, 64, 64, 1, 16, 900, id="many long prompts"),
        pytest.param(999, 64, 64, 1, 1, 2000, id="one long prompt"),
    ],
)
def test_a_small_request_starts_within_a_few_steps_of_large_ones_and_keeps_going(
    blocks, budget, most, requests, rows, length
):
    simulation = Simulation(blocks, budget, most)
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
    assert Counter(each.request.call_id for each in simulation.scheduler.running) == {
        "a": 8,
        "b": 8,
    }
    assert simulation.scheduler.preemptions == 0  # which would blame the size of the cache


def test_prompts_of_one_length_are_served_in_order_and_compute_their_prefix_once():
    simulation = Simulation(999, budget=32)
    prompts = [prompt([*range(160), last]) for last in range(4)]
    for each in prompts:
        simulation.scheduler.add(each)
    chunks = []
    while not all(each.awaits_token for each in prompts):
        chunks += simulation.step().items()
    assert [sequence for sequence, chunk in chunks if chunk.end == 161] == prompts
    assert sum(chunk.cost for _, chunk in chunks) == 160 + 4


@pytest.mark.parametrize("seed", range(20))
def test_whole_prompts_keep_to_the_budget_or_run_alone_and_streams_go_on(seed):
    rng, cache = random.Random(seed), CacheConfig((OpaqueSpec("cpu", 1),), 999)
    scheduler = scheduler_for(cache, 16, 8, prefix_cache=False)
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
        encoded = sum(
            len(each.request.encoder_prompt) for each, c in chunks.items() if c.start == 0
        )
        assert encoded + sum(len(c.token_ids) for c in chunks.values()) <= 16 or len(chunks) == 1
        stalled += 1
        for sequence, chunk in chunks.items():
            assert chunk.end == len(sequence.tokens)
            if sequence is stream:
                stream.tokens.append(1)
                stalled = 0
            else:
                scheduler.remove(sequence)
                left.remove(sequence)
        assert stalled <= 1


def test_scored_positions_are_bounded_in_each_step():
    simulation = Simulation(200, budget=2048)
    simulation.scheduler.add(scored := prompt(range(1000)))
    scored.next_logit, positions = 0, []
    while not scored.awaits_token:
        (chunk,) = simulation.step().values()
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


def test_without_the_prefix_cache_nothing_is_kept_and_few_blocks_are_touched():
    simulation = Simulation(1000, budget=64, prefix_cache=False)
    assert [simulation.run(prompt([1] * 33)) for _ in range(3)] == [33] * 3
    assert {block for block, _ in simulation.memory} == {0, 1, 2}


def test_a_prefix_is_reused_wherever_its_window_is_still_cached():
    roomy = Simulation(400, budget=256, windows=(0, 32, 32))
    tight = Simulation(90, budget=256, windows=(0, 32, 32))
    document = list(range(800))
    for simulation, for_an_early_branch in ((roomy, 2), (tight, 322)):
        assert simulation.run(prompt(document)) == 800
        assert simulation.run(prompt([*document, 1, 2])) == 2
        assert simulation.run(prompt([*document[:320], 1, 2])) == for_an_early_branch


def test_a_hybrid_goes_on_from_a_chats_last_turn_and_from_a_shared_system_prompt():
    simulation = Simulation(99, budget=64, snapshots=8)
    system, think = [1] * 40, [7] * 4
    first = [*system, *[2] * 40]
    assert simulation.run(prompt(first + think)) == 84
    assert simulation.run(prompt([*first, *[3] * 20, *think])) == 104 - 64
    # The second chat finds the system prompt's blocks, and leaves a snapshot there for the third.
    assert [simulation.run(prompt([*system, *[n] * 40])) for n in (4, 5)] == [80, 80 - 32]


def test_a_long_output_keeps_one_snapshot_and_evicts_no_other():
    simulation = Simulation(99, budget=64, snapshots=2)
    simulation.run(prompt([1] * 40))
    simulation.scheduler.add(stream := prompt([2]))
    for _ in range(100):
        decode(simulation)
    simulation.scheduler.remove(stream)
    assert [simulation.run(prompt(each)) for each in ([1] * 40, stream.tokens)] == [8, 101 - 96]


@pytest.mark.parametrize("cache", [{}, {"snapshots": 2}, {"prefix_cache": False}], ids=str)
def test_a_prefill_ends_though_a_wide_request_keeps_asking_for_its_place(cache):
    simulation = Simulation(99, budget=16, most=3, **cache)
    beams = [prompt([n] * length, group="search") for n, length in enumerate((2, 2, 49))]
    for each in beams:
        simulation.scheduler.add(each)
    simulation.step()
    simulation.scheduler.add(prompt([9], width=2))
    for _ in range(8):
        if not beams[2].awaits_token:
            simulation.step()
    assert beams[2].awaits_token


def test_an_encoders_prompt_counts_against_the_cache():
    scheduler = scheduler_for(CacheConfig((OpaqueSpec("cpu", 1),), 10), 999, 8, prefix_cache=False)
    for _ in range(3):
        scheduler.add(prompt([0], encoder_tokens=[5] * 64))
    assert (len(scheduler.schedule().chunks), scheduler.cache.blocks.in_use) == (2, 10)
