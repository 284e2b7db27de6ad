"""Recurrent layers and encoders in the packed batch, under everything that the scheduler does."""

import random

import pytest

from tests.engine.test_architectures import ARCHITECTURES
from tests.engine.test_loop import ids, mixed_requests
from tests.engine.test_narrow_precisions import errors
from tests.support.reference import Reference
from tests.support.tiny import save_tiny
from triton_lm.api.errors import SetupError
from triton_lm.api.request import Request
from triton_lm.executor.runners.mixers import is_mixer
from triton_lm.executor.startup import selection
from triton_lm.frontend.engine import complete
from triton_lm.quantization.precision import TRAITS

QWEN = "qwen3_5_text"


def save(folder, name):
    return save_tiny(folder, name, **ARCHITECTURES[name])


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


def test_decoding_sequences_share_one_call_of_each_mixer(tmp_path, start_engine):
    engine, shapes = start_engine(save(tmp_path, QWEN)), []
    (mixer,) = filter(is_mixer, engine.core.executor.runner.loaded.model.modules())
    mixer.out_proj.register_forward_hook(lambda _, inputs, y: shapes.append(y.shape[:2]))
    complete(engine, [Request(input_ids=[7] * n, max_tokens=2, ignore_eos=True) for n in (3, 5, 9)])
    assert shapes == [(1, 3), (1, 5), (1, 9), (3, 1)]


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
