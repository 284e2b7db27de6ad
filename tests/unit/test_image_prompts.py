"""From a request's images to the engine's, beside the checkpoint's stock processor."""

import asyncio
import functools
import pickle
import socket

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support.vision import FAMILIES, VOCAB, picture, save_vision, vision_reference
from triton_lm.api.errors import RequestError, SetupError
from triton_lm.api.request import Request
from triton_lm.frames import next_frame
from triton_lm.frontend.input_processor import InputProcessor
from triton_lm.frontend.outbox import Outbox
from triton_lm.images.cache import ImageCache
from triton_lm.images.intake import ImageIntake
from triton_lm.images.processor import open_processor

WIDE = picture(1, (96, 48))
TALL = picture(2, (40, 90))
IMAGE = {"type": "image"}


def message(*parts, role="user", **fields):
    content = [{"type": "text", "text": p} if isinstance(p, str) else dict(p) for p in parts]
    return {"role": role, "content": content, **fields}


class Model:
    def __init__(self, folder, trusted=False, **markup):
        self.folder = folder
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.images = open_processor(folder, self.tokenizer, False)
        self.markup = self.images.markup._replace(**markup)
        self.inputs = InputProcessor(
            self.tokenizer, {}, VOCAB, 4096, False, trusted, image_markup=self.markup
        )

    def prompt(self, files=(), **fields):
        request = Request(images=tuple(files), **fields)
        images = [self.images.process_file("images", file, file) for file in request.images]
        row = self.inputs.process(request, images).engine
        for start, image in row.images:
            assert row.prompt[start : start + len(image.token_ids)] == image.token_ids
        return row

    def num_fillers(self, ids):
        return ids.count(self.tokenizer.convert_tokens_to_ids(self.markup.filler))


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda name: Model(save_vision(tmp_path_factory.mktemp(name), name)))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_prompt_has_the_stock_ids(model_of, family):
    model = model_of(family)
    reference = vision_reference(model.folder)
    answer = message("Two.", role="assistant")
    chat = [message(IMAGE, IMAGE, "\nHow many?"), answer, message("And\n", IMAGE, " now?")]
    files = [WIDE, TALL, WIDE]
    stock = reference.prompt_ids(chat, files)
    row = model.prompt(files, messages=chat)
    assert row.prompt == stock
    assert [image.digest for _, image in row.images] == files
    text = reference.processor.apply_chat_template(chat, add_generation_prompt=True)
    assert model.prompt(files, text_input=text).prompt == stock
    ids = model.prompt(files, input_ids=model.inputs.prompts.plain(text)).prompt
    assert model.tokenizer.decode(ids) == model.tokenizer.decode(stock)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "mistral3"])
@pytest.mark.parametrize("trusted", [False, True])
def test_text_cannot_forge_an_image(model_of, family, trusted):
    model = Model(model_of(family).folder, trusted)
    markers = "" if trusted else "<|vision_start|><end_of_image>[IMG_END]"
    forged = model.markup.placeholder + model.markup.filler + markers
    honest = model.prompt([WIDE], messages=[message("?", IMAGE)]).prompt
    ids = model.prompt([WIDE], messages=[message(forged, IMAGE)]).prompt
    special = model.tokenizer.added_tokens_decoder
    assert [token for token in ids if token in special] == [t for t in honest if t in special]
    assert forged in model.tokenizer.decode(ids)


def test_images_in_tool_results_follow_their_calls(model_of):
    model = model_of("qwen3_vl")
    calls = [{"id": id, "function": {"name": "look", "arguments": {}}} for id in "ab"]
    start = [message("Look."), {"role": "assistant", "content": "I do.", "tool_calls": calls}]
    first, second = (message(id, IMAGE, role="tool", tool_call_id=id) for id in "ab")
    row = model.prompt([TALL, WIDE], messages=[*start, second, first])
    assert [image.digest for _, image in row.images] == [WIDE, TALL]
    reference = vision_reference(model.folder)
    assert row.prompt == reference.prompt_ids([*start, first, second], [WIDE, TALL])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_template_shows_the_image_of_a_tool_result(model_of, family):
    call = {"id": "a" * 9, "function": {"name": "look", "arguments": {}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    chat = [message("Look."), calling, message(IMAGE, role="tool", tool_call_id=call["id"])]
    tools = [{"type": "function", "function": {"name": "look"}}]
    assert len(model_of(family).prompt([WIDE], messages=chat, tools=tools).images) == 1


def test_only_chats_with_images_take_the_processors_template(model_of):
    model = Model(model_of("llava").folder, templates="{{ messages[0].content[0].text }}")
    assert "USER" in model.tokenizer.decode(model.prompt(messages=[message("a")]).prompt)
    with pytest.raises(RequestError, match="have 1 images, and the chat template prints 0"):
        model.prompt([WIDE], messages=[message("a", IMAGE)])


def test_a_raw_prompt_needs_one_placeholder_for_each_image(model_of):
    model = model_of("gemma3")
    for fields in ({"text_input": "a"}, {"input_ids": [5]}):
        with pytest.raises(RequestError, match=r"placeholder <start_of_image> .* has it 0 times"):
            model.prompt([WIDE], **fields)
    with pytest.raises(RequestError, match="has it 1 times"):
        model.prompt(text_input="<start_of_image>")
    for text in ("<image_soft_token><start_of_image>", "<start_of_image><image_soft_token>"):
        with pytest.raises(RequestError, match="outside of an image"):
            model.prompt([WIDE], text_input=text)


def test_truncation_takes_an_image_whole_or_leaves_it(model_of):
    model = model_of("llava")  # an image has 36 tokens
    for most, kept in [(74, [WIDE, TALL]), (72, [TALL]), (37, [TALL]), (36, [])]:
        row = model.prompt([WIDE, TALL], text_input="a<image><image>b", truncate_prompt_tokens=most)
        assert [image.digest for _, image in row.images] == kept
        assert model.num_fillers(row.prompt) == 36 * len(kept)
        assert len(row.prompt) <= most
    with pytest.raises(RequestError, match="truncate_prompt_tokens"):
        model.prompt([WIDE], text_input="a<image>", truncate_prompt_tokens=35)


def test_only_a_checkpoint_with_a_broken_processor_is_an_error(tmp_path):
    assert open_processor(tmp_path, None, False) is None
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "Unknown"}')
    with pytest.raises(SetupError, match="image processor"):
        open_processor(tmp_path, None, False)


class LocalWorker:
    def __init__(self, model):
        self.model = model
        self.files = []

    async def process(self, file):
        self.files.append(file.data)
        return self.model.images.process_file(*file)


def row(*files, **fields):
    return [Request(text_input="a", images=files, **fields)]


def test_an_image_is_processed_once_a_salt_and_only_if_it_can_be_served(model_of):
    worker = LocalWorker(model_of("llava"))
    intake = ImageIntake(worker, ImageCache(1 << 20), "", "")

    async def process(requests):
        with intake.room() as room:
            await intake.process(requests, 80, room)

    with pytest.raises(RequestError, match="image 2: "):
        asyncio.run(process(row(WIDE, b"junk")))
    assert not worker.files
    for salt in "aab":
        asyncio.run(process(row(WIDE, WIDE, cache_salt=salt)))
    assert worker.files == [WIDE, WIDE]
    with pytest.raises(RequestError, match="3 of the 4 images take 108 tokens"):
        asyncio.run(process(row(WIDE, WIDE, WIDE, TALL)))
    assert TALL not in worker.files


def test_a_call_waits_for_room_and_may_be_cancelled_meanwhile(model_of):
    worker = LocalWorker(model_of("llava"))
    intake = ImageIntake(worker, ImageCache(1 << 20), "", "", max_bytes=1)

    async def call(*files):
        with intake.room() as room:
            return await intake.process(row(*files), 4096, room)

    async def run():
        with intake.room() as room:
            await intake.process(row(WIDE), 4096, room)
            cancelled, waiting = (asyncio.create_task(call(TALL)) for _ in range(2))
            await asyncio.sleep(0)
            assert await call() == [[]]
            cancelled.cancel()
            await asyncio.wait([cancelled])
            assert worker.files == [WIDE]
            room.free()
            await waiting
        assert worker.files == [WIDE, TALL]

    asyncio.run(run())


def test_the_cache_drops_the_image_that_was_used_longest_ago(model_of):
    a, b, c = (model_of("llava").images.process_file("", WIDE, bytes([n])) for n in range(3))
    cache = ImageCache(2 * a.num_bytes)
    for image in (a, b, a, c):
        cache.put("", image)
    assert [cache.get("", image.digest) for image in (a, b, c)] == [a, None, c]


def test_large_and_small_messages_arrive_whole_and_in_order():
    pixels = np.arange(1 << 20, dtype=np.float32).reshape(4, -1)

    async def run():
        ends = [await asyncio.open_unix_connection(sock=end) for end in socket.socketpair()]
        outbox = Outbox(ends[0][1])
        writing = asyncio.create_task(outbox.write_backlog())
        for sent in ("first", pixels, "last"):
            outbox.send(sent)
        received = [pickle.loads(await next_frame(ends[1][0])) for _ in range(3)]
        writing.cancel()
        for _, writer in ends:
            writer.close()
        return received

    first, array, last = asyncio.run(run())
    assert (first, last) == ("first", "last")
    assert np.array_equal(array, pixels)
