"""LoRAs that load from a folder into slots, against PEFT's own forward."""

import json
import os
import random
import shutil
import time
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.loras import peft_reference, save_lora
from triton_lm.api.errors import RequestError
from triton_lm.api.loras import Lora
from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.checkpoint import lora_folder
from triton_lm.frontend.engine import complete, open_engine

PROMPT = tuple(range(30, 70))
WEIGHTS = "adapter_model.safetensors"
SLOTS = 8
COUNT = 32


@pytest.fixture(scope="module")
def kinds(tiny, tmp_path_factory):
    """Each is a LoRA with PEFT's model of it."""
    folder = tmp_path_factory.mktemp("kinds")
    patterns = {"rank_pattern": {"layers.1.mlp.up_proj": 8}, "alpha_pattern": {"k_proj": 3}}
    loras = (
        save_lora(tiny, folder / "few", target_modules=["v_proj"], layers_to_transform=1),
        save_lora(tiny, folder / "rs", r=7, use_rslora=True, size=0.05, dtype=torch.bfloat16),
        save_lora(tiny, folder / "patterns", **patterns),
    )
    return [(lora.source, peft_reference(tiny, lora)) for lora in loras]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("loras")


@pytest.fixture(scope="module")
def engine(tiny, kinds, root):
    settings = Settings(
        checkpoint=str(tiny),
        lora=(Lora("fixed", kinds[1][0]),),
        lora_folder=str(root),
        max_lora_rank=8,
        overlap="on",
        device_map="cpu",
        kv_cache_memory="2MiB",
    )
    with open_engine(settings) as engine:
        assert engine.core.executor.info.fallbacks == []
        yield engine


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(lora_folder, "_SETTLE_SECONDS", 0)


def put(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)


def ask(name, max_tokens=3):
    return Request(input_ids=PROMPT, lora_name=name, max_tokens=max_tokens, ignore_eos=True)


def require_equal(output, reference):
    expected = reference.chosen(PROMPT, [token.id for token in output.tokens])
    assert [token.log_prob for token in output.tokens] == pytest.approx(expected, abs=2e-4)


def finish(engine):
    while engine.core.busy:
        engine.step()


def test_many_loras_share_8_slots(tiny, kinds, root, engine):
    """LoRA n is one of the kinds, with its lora_B multiplied by a factor of its own."""
    factors = {f"n{n}": (kinds[n % 3], 0.5 + n / COUNT) for n in range(COUNT)}
    for name, ((source, _), factor) in factors.items():
        (root / name).mkdir()
        shutil.copy(f"{source}/adapter_config.json", root / name)
        weights = load_file(f"{source}/{WEIGHTS}").items()
        scaled = {key: x.float() * factor if "lora_B" in key else x for key, x in weights}
        save_file(scaled, root / name / WEIGHTS)
    rng = random.Random(0)
    names = [*factors, *rng.choices(list(factors), k=8), "", "fixed"]
    rng.shuffle(names)
    generations = [engine.add(ask(name, rng.randint(1, 3))) for name in names]
    finish(engine)
    factors |= {"": ((None, peft_reference(tiny)), 1), "fixed": (kinds[1], 1)}
    for name, generation in zip(names, generations, strict=True):
        (_, reference), factor = factors[name]
        layers = [layer for layer in reference.model.modules() if hasattr(layer, "lora_B")]
        for layer in layers:
            layer.set_scale("default", factor)
        require_equal(generation.take().grid[0][0], reference)
        for layer in layers:
            layer.set_scale("default", 1)


def test_a_started_request_keeps_its_version_and_shares_no_prefix_with_the_next(
    kinds, root, engine
):
    put(kinds[0][0], root / "edited")
    old = engine.add(ask("edited", 12))
    while not engine.core.scheduler.running:
        engine.step()
    put(kinds[2][0], root / "edited")
    engine.core.drain()
    engine.core.scheduler.undo([])  # which preempts it
    ((new,),) = complete(engine, [ask("edited")])
    require_equal(old.take().grid[0][0], kinds[0][1])
    require_equal(new, kinds[2][1])
    reused = engine.core.scheduler.reused_tokens
    complete(engine, [ask("edited")])
    assert engine.core.scheduler.reused_tokens == reused + 32


def test_a_waiting_request_gets_the_new_files_unless_its_prompt_is_outdated(kinds, root, engine):
    for name in ("weights", "template"):
        put(kinds[0][0], root / name)
    generations = [engine.add(ask(name)) for name in ("weights", "template")]
    put(kinds[1][0], root / "weights")
    (root / "template/chat_template.jinja").write_text("{{ messages[0].content }}")
    finish(engine)
    require_equal(generations[0].take().grid[0][0], kinds[1][1])
    with pytest.raises(RequestError, match="changed before the request could start; retry"):
        generations[1].take()


def test_new_weights_are_not_read_with_the_config_that_is_about_to_go(
    kinds, root, engine, monkeypatch
):
    put(kinds[2][0], root / "saving")
    edit_config(root / "saving", lora_alpha=80)
    monkeypatch.setattr(lora_folder, "_SETTLE_SECONDS", 3600)
    unsaved = [f"{kinds[2][0]}/adapter_config.json"]

    def sleep(seconds):
        if unsaved:
            shutil.copy(unsaved.pop(), root / "saving")

    monkeypatch.setattr(lora_folder, "time", SimpleNamespace(time=time.time, sleep=sleep))
    require_equal(complete(engine, [ask("saving")])[0][0], kinds[2][1])


def test_busy_slots_neither_starve_a_lora_nor_wait_for_it(kinds, root, engine):
    busy = [f"busy{n}" for n in range(SLOTS)]
    for name in (*busy, "late"):
        put(kinds[0][0], root / name)
    complete(engine, [ask(name, 1) for name in busy])
    late = None
    for step in range(2000):  # every slot always has requests that overlap
        for name in busy if step % 2 == 0 else ():
            engine.add(ask(name, 6))
        late = late or engine.add(ask("late", 1))
        engine.step()
        use = engine.core.lora_use()
        if step == 0:
            assert ("late" in use.waiting, use.slots) == (True, SLOTS + 1)
        if late.has_news:
            break
        assert step < 8 or len(use.running) >= SLOTS - 1
    require_equal(late.take().grid[0][0], kinds[0][1])
    finish(engine)


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, change):
    weights = load_file(folder / WEIGHTS)
    save_file({key: change(x).clone() for key, x in weights.items()}, folder / WEIGHTS)


def link_out(folder):
    (folder / WEIGHTS).rename(folder.parent.parent / WEIGHTS)
    (folder / WEIGHTS).symlink_to(folder.parent.parent / WEIGHTS)


DAMAGE = {
    "cut short": lambda folder: os.truncate(folder / WEIGHTS, 500),
    "has no adapter_model.safetensors": lambda folder: (folder / WEIGHTS).rename(
        folder / "adapter_model.bin"
    ),
    "'bad/adapter_config.json' is not JSON": lambda folder: os.truncate(
        folder / "adapter_config.json", 9
    ),
    "rank is 9, and must be from 1 to max_lora_rank, 8": lambda folder: edit_config(folder, r=9),
    "use_dora": lambda folder: edit_config(folder, use_dora=True),
    "do not fit": lambda folder: edit_weights(folder, lambda x: x[:, :-1]),
    "not finite": lambda folder: edit_weights(folder, lambda x: (x / 0).bfloat16()),
    "leaves lora_folder": link_out,
    "no such subfolder": shutil.rmtree,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_lora_fails_alone_and_works_once_mended(kinds, root, engine, cause):
    put(kinds[0][0], root / "bad")
    DAMAGE[cause](root / "bad")
    other = engine.add(ask("fixed"))
    with pytest.raises(RequestError, match=cause):
        complete(engine, [ask("bad")])
    shutil.rmtree(root / "bad", ignore_errors=True)
    put(kinds[0][0], root / "bad")
    require_equal(complete(engine, [ask("bad")])[0][0], kinds[0][1])
    require_equal(other.take().grid[0][0], kinds[1][1])


def test_a_name_stays_in_the_folder(kinds, root, engine):
    put(kinds[0][0], root / "..2027/mounted")  # as Kubernetes lays out a volume
    (root / "..data").symlink_to("..2027")
    (root / "mounted").symlink_to("..data/mounted")
    require_equal(complete(engine, [ask("mounted")])[0][0], kinds[0][1])
    assert {"fixed", "mounted"} <= set(engine.inputs.dialects.names())
    (root / "outside").symlink_to(kinds[0][0])
    for name in ("..", "..data", "mounted/", f"../{root.name}/mounted", kinds[0][0], "outside"):
        with pytest.raises(RequestError, match=r"cannot name a LoRA|leaves lora_folder"):
            engine.add(ask(name))


def test_a_chat_gets_the_template_and_the_eos_that_its_lora_has_now(kinds, root, engine):
    put(kinds[0][0], root / "chat")
    vocabulary = engine.inputs.vocabulary
    name, token = max(vocabulary.special_by_text.items(), key=lambda item: item[1])
    assert token not in engine.inputs.eos_ids
    for word in ("one", "another"):
        config = {"chat_template": word + "{{ messages[0].content }}", "eos_token": name}
        (root / "chat/tokenizer_config.json").write_text(json.dumps(config))
        request = Request(messages=[{"role": "user", "content": " hi"}], lora_name="chat")
        engine.inputs.dialects.find_loras([request])
        row = engine.inputs.process(request).engine
        assert vocabulary.join(row.prompt).decode().strip() == f"{word} hi"
        assert token in row.eos_ids
