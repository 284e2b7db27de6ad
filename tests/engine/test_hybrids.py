"""Recurrent layers and encoders in the packed batch, under everything that the scheduler does."""

import random
from copy import copy

import pytest

from tests.engine.test_architectures import ARCHITECTURES
from tests.engine.test_loop import ids, mixed_requests
from tests.engine.test_narrow_precisions import errors
from tests.support.platforms import add_kernels, change_platform
from tests.support.reference import Reference
from tests.support.tiny import save_tiny
from triton_lm.api.errors import SetupError
from triton_lm.api.request import Request
from triton_lm.executor.runners.mixers import is_mixer
from triton_lm.executor.startup import selection
from triton_lm.frontend.engine import complete
from triton_lm.kernels.reference import mixers as reference
from triton_lm.quantization.precision import TRAITS

QWEN = "qwen3_5_text"


def save(folder, name):
    return save_tiny(folder, name, **ARCHITECTURES[name])


UNUSUAL = {
    "minimax": {"sliding_window": None},
    "zamba": {
        "num_hidden_layers": 6,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "attention_hidden_size": 128,
    },
    "zaya": {"num_experts_per_tok": 1},
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_mixers_are_batched(name, tmp_path, start_engine):
    """One has no convolution, one cannot go on with a prompt, and one gives q, k and v."""
    checkpoint, rng = save_tiny(tmp_path, name, **UNUSUAL[name]), random.Random(0)
    stock, engine = Reference(checkpoint), start_engine(checkpoint, max_batch_tokens=24)
    prompts = [rng.choices(range(6, 500), k=length) for length in (9, 41)]
    assert engine.core.executor.runner.name == "packed"
    assert engine.core.executor.info.cache.splittable == (name != "zamba")
    requests = [Request(input_ids=p, max_tokens=6, ignore_eos=True) for p in prompts]
    expected = [[stock.greedy(prompt, 6, use_cache=False)] for prompt in prompts]
    for _ in range(2):
        assert ids(complete(engine, requests)) == expected
    assert engine.core.scheduler.reused_tokens == (0 if name == "zamba" else 32)


@pytest.mark.parametrize(("name", "tight"), [(QWEN, "48KiB"), ("t5", "192KiB")])
def test_each_request_equals_its_solo_run_on_transformers_cache(
    name, tight, tmp_path, start_engine, monkeypatch
):
    checkpoint = save(tmp_path, name)
    requests = [r for r in mixed_requests(10) if name == QWEN or not r.return_prompt_log_probs]
    with monkeypatch.context() as patch:
        patch.setattr(selection, "_packed", lambda loaded, check: 1 / 0)
        stock = start_engine(checkpoint, eager=True, max_model_len=128)
    assert stock.core.executor.runner.name == "fallback"
    expected = [ids(complete(stock, [request]))[0] for request in requests]
    for settings in ({"max_batch_tokens": 21}, {"kv_cache_memory": tight, "overlap": "on"}):
        engine = start_engine(checkpoint, max_model_len=128, **settings)
        assert engine.core.executor.info.fallbacks == []
        for _ in range(2):  # the second time, there are snapshots to go on from
            assert ids(complete(engine, requests)) == expected
        assert engine.core.scheduler.cache.blocks.in_use == 0
    assert (
        engine.core.scheduler.preemptions
        or 0 < engine.core.executor.info.cache.num_states < len(requests)
    )


@pytest.mark.parametrize("overlap", ["off", "on"])
@pytest.mark.parametrize("name", [QWEN, "mamba"])
def test_a_second_turn_does_not_recompute_the_first(name, overlap, tmp_path, start_engine):
    checkpoint, rng = save(tmp_path, name), random.Random(0)
    engine, first = start_engine(checkpoint, overlap=overlap), rng.choices(range(6, 500), k=45)
    ((answer,),) = ids(complete(engine, [Request(input_ids=first, max_tokens=25, ignore_eos=True)]))
    second = [*first, *answer, *rng.choices(range(6, 500), k=20)]
    expected = [[Reference(checkpoint).greedy(second, 8)]]
    for salt, reused in (("another", 0), ("", 64)):
        request = Request(input_ids=second, max_tokens=8, cache_salt=salt)
        assert ids(complete(engine, [request])) == expected
        assert engine.core.scheduler.reused_tokens == reused


class Oracle:
    """Drafts from the known answers, and spoils a token at random."""

    needs_last_token = False

    def __init__(self, streams):
        self._streams, self._rng = streams, random.Random(0)

    def propose(self, requests):
        return [self._draft(tokens, most) for _, tokens, most in requests]

    def _draft(self, tokens, most):
        known = (each for each in self._streams if each[: len(tokens)] == tokens)
        draft = next(known, [])[len(tokens) :][:most]
        return [5 if self._rng.random() < 0.2 else token for token in draft]

    def learn(self, sequence, accepted):
        pass


@pytest.mark.parametrize(
    ("name", "overlap"),
    [(QWEN, "off"), ("qwen3_next", "on"), ("mamba2", "on"), ("falcon_h1", "off"), ("lfm2", "off")],
)
def test_drafts_change_no_token_and_leave_snapshots_for_the_next_turn(
    name, overlap, tmp_path, start_engine, monkeypatch
):
    change_platform(monkeypatch, "cpu", mixed_buckets=(64,), cheap_tokens=18)
    checkpoint, rng = save(tmp_path, name), random.Random(0)
    stock, engine = (
        Reference(checkpoint),
        start_engine(checkpoint, overlap=overlap, max_sequences=5),
    )
    assert list(engine.core.executor.runner.graphs) == ["decode", "mixed"]
    prompts = [rng.choices(range(6, 500), k=length) for length in (3, 20, 31)]
    chats = [p + stock.greedy(p, 60 - len(p), eos_token_id=None) for p in prompts]
    speculation = engine.core.speculation
    speculation.proposers = [Oracle(chats)]
    requests = [Request(input_ids=p, max_tokens=60 - len(p), ignore_eos=True) for p in prompts]
    answers = ids(complete(engine, requests))
    assert [p + answer for p, (answer,) in zip(prompts, answers, strict=True)] == chats
    assert 30 < speculation.accepted < speculation.proposed

    turns = [chat + rng.choices(range(6, 500), k=5) for chat in chats]
    outputs = complete(engine, [Request(input_ids=turn, max_tokens=1) for turn in turns])
    assert engine.core.scheduler.reused_tokens == 3 * 48
    for turn, (output,) in zip(turns, outputs, strict=True):
        (token,) = output.tokens
        assert token.log_prob == pytest.approx(stock.log_probs(turn)[-1].max().item(), abs=1e-4)


def test_a_hybrid_takes_a_draft_model_but_cannot_be_one(tiny, tmp_path, start_engine):
    checkpoint = save(tmp_path, QWEN)
    engine = start_engine(checkpoint, draft_model=tiny)
    expected = [[Reference(checkpoint).greedy([7, 8, 9], 12)]]
    assert ids(complete(engine, [Request(input_ids=[7, 8, 9], max_tokens=12)])) == expected
    with pytest.raises(SetupError, match="the draft model cannot take back a wrong draft"):
        start_engine(tiny, draft_model=checkpoint)


def test_a_kernel_that_loses_accepted_drafts_is_dropped(tmp_path, start_engine, monkeypatch):
    def forgetful(*arguments):
        batch = copy(arguments[-1])
        batch.state_chunks = batch.state_chunks.clone()
        batch.state_chunks[:, -1] = 0
        return reference.recur(*arguments[:-1], batch)

    add_kernels(monkeypatch, "cpu", recur=forgetful)
    engine = start_engine(checkpoint := save(tmp_path, "mamba2"))
    executor = engine.core.executor
    (reason,) = executor.info.fallbacks
    assert reason.startswith("serving without the mixers' kernels: the logits differ")
    assert not (executor.info.cache.rewindable or executor.runner.graphs)
    expected = [[Reference(checkpoint).greedy([7, 8, 9], 6)]]
    assert ids(complete(engine, [Request(input_ids=[7, 8, 9], max_tokens=6)])) == expected


@pytest.mark.parametrize(
    ("name", "expected"), [(QWEN, [(1, 17)]), ("jamba", [(1, 3), (1, 5), (1, 9), (3, 1)])]
)
def test_sequences_share_the_calls_of_a_mixer(name, expected, tmp_path, start_engine):
    """On the kernels, a graph takes the second step."""
    engine, shapes = start_engine(save(tmp_path, name)), []
    (mixer,) = filter(is_mixer, engine.core.executor.runner.loaded.model.modules())
    mixer.out_proj.register_forward_hook(lambda _, inputs, y: shapes.append(y.shape[:2]))
    complete(engine, [Request(input_ids=[7] * n, max_tokens=2, ignore_eos=True) for n in (3, 5, 9)])
    assert shapes == expected


def test_the_encoder_reads_each_prompt_once(tmp_path, start_engine):
    engine, lengths = start_engine(save(tmp_path, "t5")), []
    encoder = engine.core.executor.runner.loaded.model.get_encoder()
    encoder.register_forward_hook(lambda _, inputs, y: lengths.append(y[0].shape[1]))
    requests = [Request(input_ids=[7] * n, max_tokens=6, beam_width=2) for n in (3, 9)]
    complete(engine, requests)
    assert lengths == [3, 9]


@pytest.mark.parametrize("name", [QWEN, "mamba"])
def test_states_and_snapshots_count_against_the_caches_memory(name, tmp_path, start_engine):
    checkpoint = save(tmp_path, name)
    executor = start_engine(checkpoint, kv_cache_memory="1MiB").core.executor
    pools = [pool for mixer in executor.runner._mixers for pool in mixer._pools.values()]
    pools += executor.runner.states.memories
    pools += [x[1:] for layer in executor.runner.cache.layers for x in (layer.keys, layer.values)]
    assert 0.95 * 2**20 < sum(pool.nbytes for pool in pools) == executor.info.cache.size <= 2**20
    assert 0 < executor.info.cache.num_snapshots < executor.info.cache.num_states
    with pytest.raises(SetupError, match="for one sequence; raise --kv-cache-memory"):
        start_engine(checkpoint, kv_cache_memory="4KiB")


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("name", [QWEN, "lfm2", "falcon_h1", "jamba"])
def test_a_hybrid_keeps_its_fast_paths_in_narrow_precisions(
    name, precision, tmp_path, start_engine
):
    engine = start_engine(checkpoint := save(tmp_path, name), precision=precision)
    assert engine.core.executor.info.fallbacks == []
    assert errors(engine, Reference(checkpoint)).mean() < TRAITS[precision].bounds[0]
