"""A split model's graphs with the CUDA kernels, on `meta` devices that pass for two cards.

On GPUs, a kernel that starts while no graph is recording on its card would be missing from replays.
"""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests.support.cuda import recorded_launches
from tests.support.loras import save_lora
from tests.support.platforms import load_as_on_a_gpu
from tests.support.several_cards import card_of, layers_on, move_to_meta, several_cards
from tests.support.steps import chunk
from tests.support.tiny import save_tiny
from triton_lm.executor.runners.graphs import Graphs, MixedGraphs
from triton_lm.executor.step import ForwardInput
from triton_lm.kernels import table
from triton_lm.kernels.cuda.experts import PackedStack
from triton_lm.kernels.cuda.int8 import FusedInt8Matrix
from triton_lm.kernels.cuda.matrix import as_grouped
from triton_lm.kernels.reference.matrix import Int8Matrix
from triton_lm.layers.experts import experts_of
from triton_lm.layers.lora import loras_of


@pytest.fixture
def on_two_cards(start_engine, monkeypatch):
    """Loads as on GPUs, then moves the model."""
    load_as_on_a_gpu(monkeypatch)

    def start(checkpoint, **settings):
        runner = start_engine(checkpoint, device_map="cpu", **settings).core.executor.runner
        model = runner.loaded.model
        move_to_meta(runner.loaded)
        for layer in runner.cache.layers:
            layer.device = torch.device("meta", layer.device.index)
        vars(runner.loaded.kernels).update(table.cuda_kernels())
        for experts in experts_of(model):
            experts.stack(lambda plain, dtype: PackedStack([*map(as_grouped, plain)], dtype))
        for module in list(model.modules()):
            if isinstance(getattr(module, "matrix", None), Int8Matrix):
                module.matrix = FusedInt8Matrix(module.matrix)
            for updates in loras.parts.values() if (loras := loras_of(module)) else ():
                updates.move_to(torch.device("meta", card_of(updates.down)))
        runner.cache.allocate(replace(runner.cache.config, num_blocks=8))
        return runner

    with several_cards(layers_on("cpu:0", "cpu:1")):
        yield start


@pytest.mark.parametrize(
    ("name", "precision", "has_lora", "cards"),
    [
        ("llama", "int8", True, [0, 1]),
        ("gpt_oss", "int8", False, [0, 1]),
        ("gemma3_text", "bf16", False, [0, 1, 0]),  # its head is tied to the first card's table
    ],
)
def test_every_kernel_is_in_a_graph_of_its_own_card(
    name, precision, has_lora, cards, tmp_path, on_two_cards
):
    checkpoint = save_tiny(tmp_path / "model", name)
    loras = (save_lora(checkpoint, tmp_path / "lora"),) if has_lora else ()
    runner = on_two_cards(checkpoint, precision=precision, lora=loras)
    loaded, replayed = runner.loaded, []

    class Launches:
        """A capture whose replay lists the kernels that were launched while it was open."""

        def __init__(self, device):
            self.card = device.index

        def begin(self):
            self.start = len(launches)

        def run(self, op, args, kwargs):
            return op(*args, **kwargs)

        def end(self):
            own = launches[self.start :]
            return lambda: replayed.append((self.card, own))

        def alias(self, tensor):
            return tensor

    loaded.platform = replace(loaded.platform, capture=Launches, compiles_variants=True)
    decode = chunk(20, 21, 1, [0, 1])
    steps = (
        (Graphs([1], runner.cache), [decode]),
        (MixedGraphs([31], runner.cache, 2), [decode, chunk(0, 30, 1, [2, 3])]),
    )
    with torch.no_grad(), recorded_launches() as launches:
        for graphs, chunks in steps:
            runner.graphs.clear()
            replayed.clear()
            graphs.record(runner.call_model, loaded)
            recorded = len(launches)
            runner.graphs["any"] = graphs
            logits = runner.forward(ForwardInput.of(chunks))
            assert (logits.device, len(logits)) == (loaded.device, len(chunks))
            assert len(launches) == recorded
            assert [card for card, _ in replayed] == cards
            for card, own in replayed:
                tensors = [x for launch in own for x in launch.args if torch.is_tensor(x)]
                assert {card_of(x) for x in tensors} <= {card}
            runner.graphs.clear()
            runner.forward(ForwardInput.of(chunks))
            in_graphs = Counter(launch.variant[0] for _, own in replayed for launch in own)
            assert in_graphs == Counter(launch.variant[0] for launch in launches[recorded:])
            assert in_graphs["paged_attention"] == 2
