"""Draft heads of models with sparse attention, far past the indexer's budget."""

from dataclasses import replace

import pytest
from transformers.modeling_layers import MtpModel

from tests.engine.test_draft_heads import (  # noqa: F401
    TAUGHT,
    asking,
    few_buckets,
    no_lookup,
    require_plain_drafts,
)
from tests.engine.test_draft_models import always, drafter  # noqa: F401
from tests.support.forks import ForkedFollower
from tests.support.heads import Eagle, Mtp, StreamsMtp
from tests.support.platforms import change_platform
from tests.support.sparse import save_sparse
from triton_lm.api.errors import SetupError
from triton_lm.executor.parallel import supervisor
from triton_lm.frontend.engine import complete

pytestmark = pytest.mark.usefixtures("always")
HEADS = {"deepseek_v32": Mtp, "glm_moe_dsa": Mtp, "qwen4_moe_text": StreamsMtp}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    heads = {}

    def head_of(name):
        if name not in heads:
            checkpoint = save_sparse(tmp_path_factory.mktemp(name), name)
            heads[name] = HEADS[name](checkpoint).train_on_answers().save()
        return heads[name]

    return head_of


@pytest.mark.parametrize("name", HEADS)
def test_a_trained_head_drafts_as_transformers_does(name, trained, start_engine, monkeypatch):
    head = trained(name)
    engine = start_engine(head.checkpoint, max_batch_tokens=27, speculative_tokens=2)
    executor = engine.core.executor
    assert executor.info.fallbacks == []
    assert list(executor.head.runner.graphs) == list(executor.head._writer.graphs) == ["decode"]
    require_plain_drafts(engine, head, asking(200), monkeypatch)
    require_plain_drafts(engine, head, asking(197, 3), monkeypatch)
    assert engine.core.scheduler.reused_tokens == 192

    cache = executor.info.cache
    executor.resize_cache(replace(cache, num_blocks=cache.blocks_for(80)))
    engine.core.scheduler.start_over(engine.core.empty_cache())
    require_plain_drafts(engine, head, TAUGHT, monkeypatch)
    assert engine.core.scheduler.preemptions > 0
    assert drafter(engine).accepted > 30


def test_the_head_caches_only_its_latents_and_its_indexers_keys(trained, start_engine):
    head = trained("deepseek_v32")
    config = head.reference.model.config
    with_head, without = (
        start_engine(head.checkpoint, eager=True, speculative_tokens=count).core.executor.info.cache
        for count in (2, 0)
    )
    numbers = config.kv_lora_rank + config.qk_rope_head_dim + config.index_head_dim
    assert with_head.block_bytes_on("cpu") - without.block_bytes_on("cpu") == 16 * numbers * 4


def test_transformers_reads_the_layout_that_these_tests_write_for_qwen4(trained):
    head = trained("qwen4_moe_text")
    read = MtpModel.from_pretrained(head.reference.model).layers.state_dict()
    assert all(x.equal(read[name]) for name, x in head.stock.layers.state_dict().items())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("deepseek_v32", {"precision": "fp16"}),
        ("deepseek_v32", {"tensor_parallel": 2}),
        ("qwen4_moe_text", {"precision": "int8-weights"}),
    ],
    ids=str,
)
def test_it_is_accepted_however_the_model_is_served(
    name, settings, trained, start_engine, monkeypatch
):
    if "tensor_parallel" in settings:
        monkeypatch.setattr(supervisor, "start_follower", ForkedFollower)
        change_platform(monkeypatch, "cpu", decode_buckets=(1, 2, 4, 6, 9, 12, 16, 20, 24, 32))
    engine = start_engine(trained(name).checkpoint, speculative_tokens=2, **settings)
    complete(engine, [replace(request, max_tokens=16) for request in TAUGHT])
    assert engine.core.executor.info.fallbacks == []
    assert drafter(engine).accepted > 5


def test_a_hybrid_without_its_kernels_serves_without_its_head(tmp_path, start_engine):
    head = StreamsMtp(save_sparse(tmp_path, "qwen4_moe_text")).save()
    engine = start_engine(tmp_path, eager=True)
    (fallback,) = engine.core.executor.info.fallbacks
    assert "without the multi-token prediction head: the checkpoint cannot take back" in fallback
    ((output,),) = complete(engine, asking(20, count=3))
    assert [token.id for token in output.tokens] == head.reference.greedy(range(100, 120), 3)


def test_an_eagle_is_accepted_beside_sparse_attention(tmp_path, start_engine, monkeypatch):
    checkpoint = save_sparse(tmp_path / "model", "glm_moe_dsa")
    head = Eagle(checkpoint, layers=(0, 1, 2)).train_on_answers()
    folder = head.save(tmp_path / "head", "specforge")
    engine = start_engine(checkpoint, draft_model=folder, max_batch_tokens=16, speculative_tokens=2)
    assert engine.core.executor.info.fallbacks == []
    require_plain_drafts(engine, head, TAUGHT, monkeypatch)
    assert drafter(engine).accepted > 30


@pytest.mark.parametrize("name", ["deepseek_v4", "hy_v4", "qwen4_moe_text"])
def test_an_eagle_is_refused_beside_several_streams(name, tiny, tmp_path, start_engine):
    folder = Eagle(tiny, layers=(0, 1, 1)).save(tmp_path / "head", "specforge")
    with pytest.raises(SetupError, match=f"{name}, which have several streams"):
        start_engine(save_sparse(tmp_path / "model", name), draft_model=folder, eager=True)
