"""Several models with default settings on one card, in the real Triton. The CPU plays the card."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.card import put_on_card, used
from tests.support.fragile import set_instances
from tests.support.reference import Reference
from tests.support.server import build, eventually, serving
from tests.support.tiny import save_tiny

CARD = 40 << 20
PROMPT = [7, 8, 9]


def test_instances_models_and_reloads_share_a_card_and_one_too_many_names_them(tmp_path):
    repository, card = tmp_path / "repository", tmp_path / "card"
    card.mkdir()
    # 7 MiB of weights, and a cache that could use the whole card several times over.
    sizes = {"intermediate_size": 4608, "max_position_embeddings": 2048}
    checkpoint = save_tiny(tmp_path / "small", **sizes)
    large = save_tiny(tmp_path / "large", intermediate_size=20480)
    expected = Reference(checkpoint).greedy(PROMPT, 40, eos_token_id=None)

    def stamp(name, source, *flags):
        build(repository, source, "--name", name, "--no-streaming", *flags)
        put_on_card(repository / name, card, CARD)

    def check(name):
        reply = server.generate(name, input_ids=PROMPT, max_tokens=40, ignore_eos=True)
        assert reply["output_ids"] == expected

    def client():
        while not done.wait(0.5):
            check("chat")

    stamp("chat", checkpoint)
    set_instances(repository / "chat", 2)
    stamp("ranks", checkpoint, "--tensor-parallel", 2)
    stamp("large", large)
    done = threading.Event()
    explicit = ("--model-control-mode=explicit", "--load-model=chat")
    with (
        serving(repository, *explicit, forked=True) as server,
        ThreadPoolExecutor() as pool,
    ):
        assert used(card) > 0.85 * CARD
        clients = [pool.submit(client) for _ in range(2)]
        try:
            with pytest.raises(InferenceServerException) as refusal:
                server.grpc.load_model("large")
            assert str(refusal.value).count("chat (pid ") == 2
            assert "others have left only" in str(refusal.value)

            server.grpc.load_model("ranks")
            old = server.stubs("chat")
            stamp("chat", checkpoint)
            server.grpc.load_model("chat")
            eventually(lambda: not any(stub.is_running() for stub in old))
        finally:
            done.set()
        for finished in clients:
            finished.result()
        eventually(lambda: used(card) > 0.8 * CARD)  # the caches take what the old two have left
        for name in ("chat", "ranks"):
            check(name)
            assert server.metric("fallbacks", name) == 0
    assert "ranks: the cache went from" in server.log.read_text()
    assert "limits the context" not in server.log.read_text()
