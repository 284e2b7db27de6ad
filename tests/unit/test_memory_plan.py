"""How a card's memory is divided, as a function of its size and its holders."""

import multiprocessing
import os
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.server import eventually
from triton_lm.api.errors import SetupError
from triton_lm.api.settings import Settings
from triton_lm.checkpoint.errors import explained
from triton_lm.devices.memory import driver, lease, ledger
from triton_lm.devices.memory.plan import Card, Holder, NoRoomError, Wants
from triton_lm.loading import placement
from triton_lm.quantization.precision import Precision

GIB = 1 << 30
VOCAB = 128256
# Llama 8B's cache takes 128 KiB a token: for 2,048 tokens, for 131,072, and for 256 times that.
LLAMA = Wants(GIB // 4, 16 * GIB, 4096 * GIB)


def card_with(total, *models, other_programs=0):
    """After each of these (weights, wants) has loaded in turn. Each takes 2 GiB to work in."""
    card = Card(total, total - other_programs)
    for number, (weights, wants) in enumerate(models):
        key = str(number)
        card = replace(card, free=card.free - weights - GIB)
        card = card.with_holder(key, Holder(key, number, weights, 2 * GIB, wants=wants))
        for other, size in card.asks_of(key).items():
            card = resized(card, other, size)
        card = resized(card, key, card.available_to(key))
    return card


def resized(card, key, size):
    holder = card.holders[key]
    card = replace(card, free=card.free + holder.cache - size)
    return card.with_holder(key, replace(holder, cache=size, allocated=size))


def placed(card, gib, precision="fp16", **settings):
    def card_of(device):
        return Card(500 * GIB, 500 * GIB) if device == "cpu" else card

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        arguments = Settings(**settings), Precision(precision, torch.float16), int(gib * GIB), VOCAB
        return placement.place(*arguments, card_of).arguments


@pytest.mark.parametrize(
    ("total", "weights", "precision"),
    [(80, 15, "fp16"), (80, 8.5, "int8"), (80, 32, "fp16"), (40, 15, "fp16"), (24, 8.5, "int8")],
)
def test_a_second_copy_goes_on_the_gpu_if_its_weights_fit(total, weights, precision):
    """That is a reload, a second instance or a second model."""
    model = int(weights * GIB), LLAMA
    card = card_with(total * GIB, model)
    assert card.free < (weights + 2) * GIB  # the first one's cache has the memory
    assert placed(card, weights, precision) == {"device_map": {"": 0}}
    first, second = card_with(total * GIB, model, model).holders.values()
    assert first.cache == pytest.approx(second.cache, abs=2)
    assert first.cache >= LLAMA.least


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(
    "card",
    [
        card_with(80 * GIB, (50 * GIB, LLAMA)),
        card_with(80 * GIB, (GIB, Wants.exactly(50 * GIB))),
        card_with(80 * GIB, other_programs=50 * GIB),
    ],
)
def test_a_model_that_would_fit_an_empty_card_is_refused_and_not_offloaded(card, precision):
    with pytest.raises(NoRoomError, match=r"need 50\.00 GiB .* others have left only 2\d\.\d+ GiB"):
        placed(card, 50, precision)


def test_only_a_model_that_is_too_large_is_offloaded():
    assert placed(card_with(24 * GIB), 21) == {"device_map": {"": 0}}
    alone = placed(card_with(24 * GIB), 30)["max_memory"]
    beside = placed(card_with(24 * GIB, (GIB, LLAMA)), 30)["max_memory"]
    assert 17 * GIB < alone[0] < 24 * GIB
    assert 14 * GIB < beside[0] < alone[0]  # the other's cache gives way
    with pytest.raises(NoRoomError, match="others have left"):  # its own reload
        placed(card_with(24 * GIB, (alone[0], LLAMA)), 30)
    with pytest.raises(NoRoomError, match="too little; try a smaller --precision"):
        placed(card_with(24 * GIB), 30, "int8")


def test_a_model_goes_whole_to_another_gpu_before_it_is_split(monkeypatch):
    cards = {0: card_with(40 * GIB, (27 * GIB, LLAMA)), 1: card_with(40 * GIB)}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    arguments = Settings(), Precision("fp16", torch.float16), 27 * GIB, VOCAB
    assert placement.place(*arguments, cards.get) == ({"device_map": {"": 1}}, {1: 27 * GIB})


def test_the_user_may_choose_to_offload_beside_another_program():
    card = card_with(80 * GIB, other_programs=50 * GIB)
    assert placed(card, 50, max_memory="0=20GiB")["max_memory"][0] == 20 * GIB


def test_the_log_says_what_offloading_costs():
    model = torch.nn.ParameterList([torch.empty(25 * 10**8, device="meta"), torch.empty(10)])
    assert "9.31 GiB of the 9.31 GiB" in placement.offloading_cost(model, [0, "cpu"])
    assert "PCIe 4, a request gets at most 2.5 tokens/s" in placement.offloading_cost(model, [0])
    assert "SSD, a request gets at most 0.5 tokens/s" in placement.offloading_cost(model, ["disk"])


def test_a_small_cache_leaves_the_rest_to_a_large_one():
    small = Wants(1 << 20, 1 << 24, GIB)
    large, other = card_with(80 * GIB, (15 * GIB, LLAMA), (GIB, small)).holders.values()
    assert other.cache == GIB
    assert large.cache > 50 * GIB


def test_every_model_gets_its_context_before_any_gets_more():
    short = Wants(GIB // 4, GIB, 256 * GIB)
    long, other = card_with(57 * GIB, (15 * GIB, LLAMA), (15 * GIB, short)).holders.values()
    assert long.cache > LLAMA.context > 4 * other.cache > 4 * short.context


SIZES = st.integers(0, 40 * GIB)
WANTS = st.builds(lambda *sizes: Wants(*sorted(sizes)), st.integers(1, GIB), SIZES, SIZES)


@given(st.integers(8, 140), st.lists(st.tuples(SIZES, WANTS), max_size=6), SIZES)
def test_whatever_loads_no_card_is_overbooked_and_no_cache_is_starved(total, models, foreign):
    total, loaded = total * GIB + foreign, []
    card = card_with(total, other_programs=foreign)
    for weights, wants in models:
        if weights + 3 * GIB + wants.least <= card.obtainable:
            loaded.append((weights, wants))
            card = card_with(total, *loaded, other_programs=foreign)
        assert card.free >= sum(holder.working for holder in card.holders.values())
        for holder in card.holders.values():
            assert holder.wants.least <= holder.cache <= holder.wants.most


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """GPUs of 80 GiB. The test says how much is free on each."""
    state = SimpleNamespace(free=[80 * GIB] * 2)
    monkeypatch.setattr(ledger, "ROOT", tmp_path)
    monkeypatch.setattr(driver, "card_id", lambda device: f"GPU-{device}")
    for name in ("total_and_free", "total_and_free_from_outside"):
        monkeypatch.setattr(driver, name, lambda device: (80 * GIB, state.free[device]))
    monkeypatch.setattr(driver, "held_by_torch", lambda device: 0)
    monkeypatch.setattr(driver, "programs", lambda device: {77: ("trainer", 3 * GIB)})
    return state


def holding(name, cache, devices=(0,), mirrors=(), wants=LLAMA):
    held = lease.Lease(name, devices, mirrors)
    holder = replace(held.blank, weights=15 * GIB, cache=cache, allocated=cache, wants=wants)
    held.publish(dict.fromkeys(devices, holder))
    return held, holder


def test_an_error_for_lack_of_memory_names_every_holder(gpu):
    holders = holding("chat", 20 * GIB), holding("code", GIB, wants=Wants.exactly(GIB))
    new = lease.Lease("new", [0])
    with pytest.raises(SetupError) as caught, new.loading(), explained("weights"):
        new.card(0)
        raise torch.OutOfMemoryError("CUDA out of memory")
    message = str(caught.value)
    assert f"chat (pid {os.getpid()}) holds 15.00 GiB of weights and 20.00 GiB of cache" in message
    assert "and 1.00 GiB of fixed cache" in message
    assert "GPU 0 has 80.00 GiB" in message
    assert "trainer (pid 77) holds 3.00 GiB" in message
    assert holders[0][0].asked_size(0) is None


def test_rank_0_answers_for_the_gpus_of_the_other_ranks(gpu):
    ranks, holder = holding("large", 60 * GIB, mirrors=[1])
    gpu.free = [4 * GIB, 4 * GIB]
    new = lease.Lease("new", [1])
    claim = {1: replace(new.blank, working=24 * GIB, wants=LLAMA)}
    loading = threading.Thread(target=new.make_room, args=[claim])
    loading.start()
    eventually(lambda: ranks.asked_size(0))
    size = ranks.asked_size(0)
    assert size == pytest.approx(0.9 * (64 - 24) * GIB / 2, rel=0.01)
    assert loading.is_alive()
    ranks.publish({0: replace(holder, cache=size, allocated=size)})
    loading.join()


def test_a_load_does_not_wait_for_ever(gpu, monkeypatch):
    monkeypatch.setattr(lease, "_SHRINK_SECONDS", 0)
    stuck, _ = holding("stuck", 60 * GIB)
    gpu.free[0] = 4 * GIB
    new = lease.Lease("new", [0])
    with pytest.raises(NoRoomError, match="the cache of stuck has not shrunk"):
        new.make_room({0: replace(new.blank, working=24 * GIB)})
    new.close()
    assert stuck.asked_size(0) is None


def test_a_cache_grows_into_what_our_models_leave_and_not_into_other_programs_memory(gpu):
    gpu.free[0] = 10 * GIB
    model = lease.Lease("model", [0])
    holder = replace(model.blank, wants=LLAMA)
    size = model.available(0, holder)
    gpu.free[0] = 60 * GIB
    assert model.available(0, holder) == size

    old, _ = holding("old", 10 * GIB)
    gpu.free[0] = 10 * GIB
    new = lease.Lease("new", [0])
    assert new.available(0, holder) < 10 * GIB
    old.close()
    gpu.free[0] = 36 * GIB
    assert new.available(0, holder) > 32 * GIB


def test_loads_take_turns_on_a_card_and_not_on_different_ones(gpu):
    with (
        lease.Lease("first", [0]).loading(),
        lease.Lease("beside", [1, 0]).turn_if_free() as beside,
        lease.Lease("elsewhere", [1]).turn_if_free() as elsewhere,
    ):
        assert (beside, elsewhere) == (False, True)


def test_a_holder_that_dies_drops_out(gpu, tmp_path):
    def hold_and_die():
        held = holding("doomed", GIB)
        os._exit(len(held[0].card(0).holders))

    child = multiprocessing.get_context("fork").Process(target=hold_and_die)
    child.start()
    child.join()
    assert child.exitcode == 1
    assert not lease.Lease("next", [0]).card(0).holders
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_folder_that_others_can_write_to_is_refused(gpu, tmp_path):
    (folder := tmp_path / f"triton-lm-gpus-{os.geteuid()}").mkdir()
    folder.chmod(0o777)
    with pytest.raises(SetupError, match="only this user can open"):
        lease.Lease("model", [0])
