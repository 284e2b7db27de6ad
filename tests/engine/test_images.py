"""Images in the engine, beside plain transformers on tiny vision-language models."""

import gc
import random
import weakref

import pytest

from tests.support.vision import FAMILIES, picture, save_vision, vision_reference
from triton_lm.api.errors import RequestError
from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.executor.vision.encoder import ImageEncoder
from triton_lm.executor.vision.slices import Sliced
from triton_lm.frontend.engine import complete, open_engine

WIDE = picture(1, (96, 48))
TALL = picture(2, (40, 90))
ALSO_WIDE = picture(3, (96, 48))
IMAGE = {"type": "image"}
TOLERANCE = 2e-3


def chat(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return [{"role": "user", "content": content}]


def ask(messages, images=(), **settings):
    settings = {"max_tokens": 6, "ignore_eos": True, "return_log_probs": True} | settings
    return Request(messages=messages, images=tuple(images), **settings)


def require_stock(checkpoint, request, output):
    new = [token.id for token in output.tokens]
    reference = vision_reference(checkpoint)
    rows = reference.log_probs(request.messages, request.images, new[:-1])[-len(new) :]
    assert output.num_input_tokens == len(reference.prompt_ids(request.messages, request.images))
    assert [token.log_prob for token in output.tokens] == pytest.approx(
        rows.amax(1).tolist(), abs=TOLERANCE
    )


@pytest.fixture(scope="module")
def checkpoint_of(tmp_path_factory):
    saved = {}

    def get(family):
        if family not in saved:
            saved[family] = save_vision(tmp_path_factory.mktemp(family), family)
        return saved[family]

    return get


def opened(checkpoint, **settings):
    defaults = {"precision": "fp32", "max_batch_tokens": 12, "max_sequences": 4}
    return open_engine(Settings(checkpoint=checkpoint, **defaults | settings))


@pytest.fixture(scope="module")
def qwen(checkpoint_of):
    with opened(checkpoint_of("qwen3_vl"), overlap="on") as engine:
        yield engine


@pytest.mark.parametrize("family", FAMILIES)
def test_images_in_a_batch_with_text_give_the_stock_logits(checkpoint_of, family):
    checkpoint = checkpoint_of(family)
    requests = [
        ask(chat("Compare", IMAGE, "with", IMAGE, "and say why."), [WIDE, TALL]),
        ask(chat("No picture here, only some words.")),
        ask(chat(IMAGE, "What is this?"), [WIDE]),
        ask(chat(IMAGE, "What is this?"), [ALSO_WIDE]),  # the same ids, which must share no block
    ]
    again = ask(chat(IMAGE, "What is this? Say it in a few more words."), [WIDE])
    with opened(checkpoint) as engine:
        assert engine.core.executor.runner.name == "packed"
        assert "decode" in engine.core.executor.runner.graphs
        assert not [text for text in engine.core.executor.info.fallbacks if "attention" not in text]
        rows = complete(engine, requests) + complete(engine, [again])
        assert engine.core.images.num_encoded == 3
    for request, (output,) in zip([*requests, again], rows, strict=True):
        require_stock(checkpoint, request, output)


def test_a_second_question_reuses_the_blocks_unless_its_salt_differs(qwen):
    def cached_and_encoded(question, **settings):
        before = qwen.core.images.num_encoded
        request = ask(chat(IMAGE, question), [picture(7, (96, 96))], **settings)
        ((output,),) = complete(qwen, [request])
        return output.num_cached_tokens >= 16, qwen.core.images.num_encoded - before

    assert cached_and_encoded("Who?") == (False, 1)
    assert cached_and_encoded("Where?") == (True, 0)
    assert cached_and_encoded("Where?", cache_salt="another") == (False, 1)


def test_a_stream_flows_while_an_image_is_encoded(qwen, checkpoint_of, monkeypatch):
    monkeypatch.setattr("triton_lm.engine.images._BUSY_SECONDS", 0)  # so, pause at every module
    text = ask(chat("Go on."), max_tokens=40)
    stream = qwen.add(text)
    qwen.step()
    request = ask(chat(IMAGE, "And this?"), [picture(8, (64, 64))])
    with_image = qwen.add(request)
    (sequence,) = qwen.core.scheduler.running
    while qwen.core.images and not sequence.ended:
        qwen.step()
    assert sequence.num_generated > 10
    while qwen.core.busy:
        qwen.step()
    require_stock(checkpoint_of("qwen3_vl"), text, stream.take().grid[0][0])
    require_stock(checkpoint_of("qwen3_vl"), request, with_image.take().grid[0][0])


def test_an_encoding_that_is_cancelled_or_fails_harms_no_other(qwen, checkpoint_of, monkeypatch):
    monkeypatch.setattr("triton_lm.engine.images._IDLE_SECONDS", 0)
    encodings = []

    def watched(*arguments):
        work = Sliced(*arguments)
        encodings.append(weakref.ref(work))
        return work

    monkeypatch.setattr("triton_lm.executor.local.Sliced", watched)
    cancelled = qwen.add(ask(chat(IMAGE), [picture(9, (64, 64))]))
    qwen.step()
    (encoding,) = encodings
    qwen.outputs.remove(cancelled)
    assert not qwen.core.busy
    assert encoding() is None  # or it would keep its activations for good

    encode = ImageEncoder.encode
    failures = [RuntimeError("can't allocate memory")]

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return encode(*arguments)

    monkeypatch.setattr(ImageEncoder, "encode", fail_once)
    failing = qwen.add(ask(chat(IMAGE), [picture(10, (64, 64))]))
    request = ask(chat(IMAGE), [picture(9, (64, 64))])
    ((output,),) = complete(qwen, [request])
    require_stock(checkpoint_of("qwen3_vl"), request, output)
    with pytest.raises(RequestError, match="out of memory"):
        failing.take()


@pytest.mark.parametrize(("family", "room"), [("gemma3", "112KiB"), ("qwen3_vl", "144KiB")])
def test_requests_with_images_survive_a_small_cache(checkpoint_of, family, room):
    """They are preempted, and go on from prefixes that end inside an image."""
    checkpoint = checkpoint_of(family)
    rng = random.Random(0)
    requests = [
        ask(
            chat("So " * rng.randrange(3), IMAGE, "Why? " * n),
            [rng.choice([WIDE, TALL])],
            max_tokens=30,
        )
        for n in range(1, 5)
    ]
    with opened(checkpoint, kv_cache_memory=room) as engine:
        rows = complete(engine, requests)
        assert engine.core.scheduler.preemptions
    for request, (output,) in zip(requests, rows, strict=True):
        require_stock(checkpoint, request, output)


def test_a_two_way_image_that_runs_out_of_memory_fails_alone(checkpoint_of, monkeypatch):
    """No smaller budget helps, since its tokens cannot be split."""
    with opened(checkpoint_of("gemma3"), eager=True) as engine:
        submit = engine.core.executor.submit

        def submit_if_small(step):
            if len(step.forward.token_ids) > 20:
                raise MemoryError
            return submit(step)

        monkeypatch.setattr(engine.core.executor, "submit", submit_if_small)
        failing = engine.add(ask(chat(IMAGE), [WIDE]))
        request = ask(chat("Only words."))
        text = engine.add(request)
        for _ in range(200):
            engine.step()
        assert not engine.core.busy
    require_stock(checkpoint_of("gemma3"), request, text.take().grid[0][0])
    with pytest.raises(RequestError, match="out of memory"):
        failing.take()


def test_without_the_prefix_cache_nothing_of_an_image_is_kept(checkpoint_of):
    with opened(checkpoint_of("llava"), prefix_cache=False, eager=True) as engine:
        request = ask(chat(IMAGE), [WIDE])
        assert engine.process_images(request) != engine.process_images(request)
        engine.add(request)
        while not engine.core.scheduler.running:
            engine.step()
        vectors = weakref.ref(engine.core.scheduler.running[0].request.embedded._spans[0].embedded)
        complete(engine, [ask(chat("Only words."), max_tokens=20)])
        gc.collect()
        assert vectors() is None


def test_text_only_leaves_the_tower_out(checkpoint_of):
    with opened(checkpoint_of("llava"), text_only=True, eager=True) as engine:
        weights = engine.core.executor.runner.loaded.model.state_dict()
        assert not [name for name in weights if "vision_tower" in name]
        with pytest.raises(RequestError, match="--text-only"):
            engine.add(ask(chat(IMAGE), [WIDE]))


def test_a_model_whose_images_fail_the_self_check_serves_its_text(checkpoint_of, monkeypatch):
    monkeypatch.setattr("triton_lm.executor.runners.packed.give_axes", lambda *_: None)
    with opened(checkpoint_of("qwen3_5"), eager=True) as engine:
        with pytest.raises(RequestError, match="after an image, the logits differ"):
            engine.add(ask(chat(IMAGE), [WIDE]))
        request = ask(chat("Only words."))
        require_stock(checkpoint_of("qwen3_5"), request, complete(engine, [request])[0][0])
