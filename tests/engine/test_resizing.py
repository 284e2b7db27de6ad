"""A cache that shrinks and grows while the engine serves changes no answer."""

import shutil
from contextlib import ExitStack

import pytest
import torch

from tests.engine.test_architectures import DOGE
from tests.engine.test_loop import tokens_of
from tests.support.card import pretend, used
from tests.support.reference import Reference
from tests.support.steps import Delayed
from tests.support.tiny import save_tiny
from triton_lm.api.errors import RequestError
from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.devices.memory import driver
from triton_lm.devices.memory.ledger import Ledger
from triton_lm.devices.memory.plan import Holder
from triton_lm.engine import resizing
from triton_lm.executor.startup import capacity
from triton_lm.frontend.engine import complete, open_engine
from triton_lm.kernels.paged import AttentionLayer

CARD = 64 << 20
PROMPTS = [tuple(range(10 * i + 5, 10 * i + 25)) for i in range(4)]


class Sharing:
    """An engine on a pretend card, and a neighbour that the test plays."""

    def __init__(self, engine):
        self.engine, self._resizer = engine, resizing.CacheResizer(engine.core, lambda: None)
        self.neighbour = Ledger("pretend", "neighbour")
        ((self._key, self.holder),) = self.neighbour.read().items()

    @property
    def size(self):
        return self.engine.core.executor.info.cache.size

    def ask(self, size):
        """The neighbour takes the rest of the card."""
        self.neighbour.write(Holder("neighbour", 0, working=CARD, asks={self._key: size}))

    def add(self, prompt, **fields):
        return self.engine.add(Request(input_ids=prompt, ignore_eos=True, **fields))

    def run(self, steps):
        for _ in range(steps):
            self._resizer.poll()
            self.engine.step()


@pytest.fixture
def share(monkeypatch, tmp_path, few_buckets):
    pretend("triton_lm", tmp_path, CARD, monkeypatch.setattr)
    monkeypatch.setattr(resizing, "POLL_SECONDS", 0)
    monkeypatch.setattr(capacity, "_SHORTEST_CONTEXT", 48)
    with ExitStack() as stack:

        def start(checkpoint, **settings):
            settings = Settings(checkpoint=checkpoint, max_sequences=8, **settings)
            engine = stack.enter_context(open_engine(settings, served_as="first"))
            if settings.overlap == "on":
                engine.core.executor = Delayed(engine.core.executor)
            return Sharing(engine)

        yield start


@pytest.mark.parametrize(
    ("model_type", "overlap"),
    [("llama", "on"), ("llama", "off"), ("lfm2", "on"), ("t5", "off"), ("doge", "off")],
)
def test_running_requests_equal_transformers(model_type, overlap, share, tmp_path):
    overrides = {
        "lfm2": {"layer_types": ["conv", "full_attention"]},
        "t5": {"decoder_start_token_id": 0},
        "doge": DOGE,
    }
    checkpoint = save_tiny(tmp_path / "model", model_type, **overrides.get(model_type, {}))
    shared = share(checkpoint, overlap=overlap, max_model_len=128)
    whole, runner = shared.size, shared.engine.core.executor.runner
    graphs = list(getattr(runner, "graphs", ()))
    asked = [({}, {}), ({}, {}), ({"beam_width": 3, "num_return_sequences": 1}, {"num_beams": 3})]
    asked.append(({"repetition_penalty": 1.4},) * 2)
    generations = [
        shared.add(prompt, max_tokens=24, **ours)
        for prompt, (ours, _) in zip(PROMPTS, asked, strict=True)
    ]
    shared.run(5)
    shared.ask(shared.holder.wants.least)
    shared.run(5)
    assert shared.size <= shared.holder.wants.least < whole
    assert shared.engine.core.busy
    shared.neighbour.close()
    shared.run(60)
    assert (shared.size, shared.engine.core.context) == (whole, 128)
    assert list(getattr(runner, "graphs", ())) == graphs
    reference = Reference(checkpoint)
    for generation, prompt, (_, theirs) in zip(generations, PROMPTS, asked, strict=True):
        assert tokens_of(generation) == reference.greedy(prompt, 24, eos_token_id=None, **theirs)


def test_a_request_that_is_too_long_for_the_new_size_finishes_first(tiny, share):
    shared = share(tiny, speculative_tokens=0)
    whole, engine = shared.size, shared.engine
    long = shared.add(PROMPTS[0], max_tokens=80)
    late = engine.inputs.process(Request(input_ids=PROMPTS[1], fill_context=True)).engine
    too_long = engine.inputs.process(Request(input_ids=PROMPTS[1], max_tokens=80)).engine
    shared.ask(shared.holder.wants.least)
    shared.run(70)
    assert shared.size == whole
    with pytest.raises(RequestError, match="exceed the context of 48 tokens"):
        shared.add(PROMPTS[0], max_tokens=80)
    shared.run(15)
    assert shared.size == shared.holder.wants.least
    assert tokens_of(long) == Reference(tiny).greedy(PROMPTS[0], 80, eos_token_id=None)
    with pytest.raises(RequestError, match="100 tokens exceed the context of 48"):
        engine.core.add(too_long)
    engine.core.add(late)
    assert late.max_tokens == 48 - len(PROMPTS[1])


def test_a_busy_engine_does_not_pause_for_memory_that_it_has_no_use_for(tiny, share):
    shared = share(tiny, speculative_tokens=0)
    whole = shared.size
    shared.ask(whole // 2)
    shared.run(1)
    shared.add(PROMPTS[0], max_tokens=20)
    shared.neighbour.close()
    shared.run(19)
    assert shared.size == whole // 2
    shared.run(3)
    assert shared.size == whole


def test_growing_into_memory_that_another_program_took_harms_nothing(tiny, share, monkeypatch):
    shared = share(tiny)
    half = shared.engine.core.executor.info.cache.num_blocks // 2
    shared.ask(shared.size // 2)
    shared.run(1)

    def allocate(layer, num_blocks, real=AttentionLayer.allocate):
        if num_blocks > half + 1:
            raise torch.OutOfMemoryError
        real(layer, num_blocks)

    monkeypatch.setattr(AttentionLayer, "allocate", allocate)
    shared.neighbour.close()
    shared.run(1)
    blocks = shared.engine.core.scheduler.cache.blocks
    assert blocks.size == half
    shared.run(3)
    assert shared.engine.core.scheduler.cache.blocks is blocks  # it does not try again
    ((output,),) = complete(shared.engine, [Request(input_ids=PROMPTS[0], max_tokens=8)])
    assert [token.id for token in output.tokens] == Reference(tiny).greedy(PROMPTS[0], 8)


def test_what_torch_keeps_after_steps_is_not_counted_twice(tiny, share, monkeypatch):
    shared = share(tiny)
    monkeypatch.setattr(driver, "held_by_torch", lambda device: 1000)
    shared.run(1)
    (holder,) = shared.neighbour.read().values()
    assert holder.allocated == holder.cache + 1000


def test_a_model_serves_on_when_the_ledger_is_removed(tiny, share, tmp_path):
    shared = share(tiny)
    shutil.rmtree(*tmp_path.glob("triton-lm-gpus-*"))
    shared.run(1)
    generation = shared.add(PROMPTS[0], max_tokens=4)
    shared.run(5)
    assert tokens_of(generation) == Reference(tiny).greedy(PROMPTS[0], 4, eos_token_id=None)


def test_a_size_that_the_user_chose_is_kept(tiny, share):
    shared = share(tiny, kv_cache_memory="1MiB")
    assert shared.holder.wants == (1 << 20,) * 3
    shared.ask(1 << 19)
    shared.run(1)
    assert shared.size == 1 << 20


def test_a_closed_engine_holds_no_cache_and_no_graphs(tiny, share, tmp_path):
    with open_engine(Settings(checkpoint=tiny, max_sequences=8), served_as="first") as engine:
        runner = engine.core.executor.runner
        weights = runner.loaded.model.get_memory_footprint()
        assert runner.graphs
        assert len(Ledger("pretend", "neighbour").read()) == 1
    assert not runner.graphs
    # Only the scratch block is left.
    assert used(tmp_path) == weights + sum(layer.block_bytes for layer in runner.cache.layers)
    assert Ledger("pretend", "neighbour").read() == {}
