"""What an output says of the prefix cache."""

import pytest

from triton_lm.api.request import Request
from triton_lm.frontend.engine import complete


def cached(engine, *starts, **more):
    """For prompts of 20 tokens, which fill one block."""
    prompts = [tuple(range(start, start + 20)) for start in starts]
    requests = [Request(input_ids=ids, max_tokens=40, ignore_eos=True, **more) for ids in prompts]
    return [row[0].num_cached_tokens for row in complete(engine, requests)]


@pytest.mark.parametrize("overlap", ["off", "on"])
def test_a_hit_counts_once_and_a_preempted_sequences_own_blocks_do_not(tiny, start_engine, overlap):
    engine = start_engine(tiny, kv_cache_memory="48KiB", overlap=overlap)  # six blocks
    scheduler = engine.core.scheduler
    assert cached(engine, 50, 100) == [0, 0]
    assert min(scheduler.preemptions, scheduler.reused_tokens) > 0
    assert cached(engine, 150) + cached(engine, 150) == [0, 16]
    assert cached(engine, 150, beam_width=2) == [16]
