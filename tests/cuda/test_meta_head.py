"""A draft head on the CUDA kernels and torch's `meta` device; see test_meta_device.py."""

from dataclasses import replace

import torch

from tests.cuda.test_meta_device import META, on_meta  # noqa: F401
from tests.support.cuda import recorded_launches
from tests.support.heads import Mtp
from tests.support.steps import chunk
from tests.support.tiny import save_tiny
from triton_lm.executor.heads.head import Head
from triton_lm.executor.startup import head as startup
from triton_lm.executor.step import ForwardInput, SamplingInput, StepInput, ints
from triton_lm.kernels import table
from triton_lm.layers.edits import Edits


def test_hidden_states_stay_on_the_device(tmp_path, on_meta, monkeypatch):  # noqa: F811
    parts = []

    def prepare(served, loaded, layout, *_):
        runner, check = startup.choose_runner(loaded)
        startup.add_fast_paths(runner, check)
        parts.extend([runner, layout, check])

    monkeypatch.setattr(startup, "_attach", prepare)
    served = on_meta(Mtp(save_tiny(tmp_path, "qwen3")).save().checkpoint, "bf16")
    runner = parts[0]
    runner.loaded.model.to(META)
    runner.loaded.model.lm_head._device = runner.loaded.device = runner.cache.layers[0].device = (
        META
    )
    vars(runner.loaded.kernels).update(table.cuda_kernels())
    with Edits() as edits, torch.no_grad(), recorded_launches() as launches:
        runner.cache.allocate(runner.cache.config)
        head = Head(served, *parts, 64, edits)
        served.cache.allocate(replace(served.cache.config, num_blocks=8))
        step = ForwardInput.of([chunk(20, 21, 1, [0, 1]), chunk(0, 30, 0, [2, 3])])
        served.forward(step)
        del launches[:]
        head.follow(StepInput(step, SamplingInput(), ints([7])), torch.empty(1).long().to(META))
        for start in (21, 22):
            logits = head.draft(ForwardInput.of([chunk(start, start + 1, 1, [0, 1])]), start == 21)
            assert (logits.device, logits.shape) == (META, (1, 512))
    assert [launch.variant[0] for launch in launches].count("paged_attention") == 2
    assert all(x.is_meta for each in launches for x in each.args if isinstance(x, torch.Tensor))
