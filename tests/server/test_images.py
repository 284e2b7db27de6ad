"""Images on a real Triton, by every route, with a tiny Qwen3-VL."""

import base64
import io
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import numpy as np
import openai
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.support.gateway import gateway_to
from tests.support.server import build, post, serving
from tests.support.vision import picture, question, save_vision, vision_reference

FIRST = picture(1)
SECOND = picture(2, (32, 48))
WORDS = "What is this?"
COUNT = 8
CHAT = json.dumps([{"role": "user", "content": WORDS}])

# The ensemble's first step turns pixels into a file, as one that crops or detects would.
ENCODER = """
import io
import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image

class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse([self.encode(request)]) for request in requests]

    def encode(self, request):
        (pixels,) = pb_utils.get_input_tensor_by_name(request, "pixels").as_numpy()
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG")
        return pb_utils.Tensor("file", np.array([[file.getvalue()]], object))
"""
ENCODER_CONFIG = """
backend: "python"
max_batch_size: 1
input { name: "pixels" data_type: TYPE_UINT8 dims: [-1, -1, 3] }
output { name: "file" data_type: TYPE_STRING dims: [1] }
instance_group { kind: KIND_CPU }
"""
ENSEMBLE_CONFIG = """
platform: "ensemble"
max_batch_size: 1
input { name: "pixels" data_type: TYPE_UINT8 dims: [-1, -1, 3] }
input { name: "messages" data_type: TYPE_STRING dims: [1] }
input { name: "max_tokens" data_type: TYPE_INT32 dims: [1] }
output { name: "ids" data_type: TYPE_INT32 dims: [-1, -1] }
ensemble_scheduling {
  step {
    model_name: "encode" model_version: -1
    input_map { key: "pixels" value: "pixels" }
    output_map { key: "file" value: "file" }
  }
  step {
    model_name: "eyes-unary" model_version: -1
    input_map { key: "images" value: "file" }
    input_map { key: "messages" value: "messages" }
    input_map { key: "max_tokens" value: "max_tokens" }
    output_map { key: "output_ids" value: "ids" }
  }
}
"""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_vision(tmp_path_factory.mktemp("checkpoints") / "eyes", "qwen3_vl")


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """A web server on loopback, with /second.png."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "second.png").write_bytes(SECOND)
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.05], daemon=True).start()
        yield f"127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.fixture(scope="module")
def triton(tmp_path_factory, checkpoint, host):
    folder = tmp_path_factory.mktemp("images")
    repository = folder / "repository"
    copy = shutil.copytree(checkpoint, folder / "eyes")
    flags = ("--precision=fp32", "--kv-cache-memory=8MiB", "--clients=vllm", "--bundle")
    build(repository, copy, *flags, f"--image-hosts={host}")
    shutil.rmtree(copy)  # so the bundle must hold the processor's files
    for name, config in (("encode", ENCODER_CONFIG), ("look", ENSEMBLE_CONFIG)):
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "config.pbtxt").write_text(config)
    (repository / "encode/1/model.py").write_text(ENCODER)
    with serving(repository, forked=True) as client:
        yield client


@pytest.fixture(scope="module")
def gateway(triton):
    with gateway_to(triton) as address:
        yield address


@pytest.fixture(scope="module")
def sdk(gateway):
    with openai.OpenAI(base_url=f"{gateway}/v1", api_key="any", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def plain(checkpoint):
    return vision_reference(checkpoint)


def ids_for(plain, *files):
    return plain.greedy(question(WORDS, len(files)), files, COUNT)


def text_for(plain, *files):
    return plain.decode(ids_for(plain, *files))


def encoded(file):
    return base64.b64encode(file).decode()


def data_url(file):
    return f"data:image/png;base64,{encoded(file)}"


def asking(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": WORDS}]}]


def chat(sdk, *urls):
    asked = {"model": "eyes", "messages": asking(*urls), "max_tokens": COUNT, "temperature": 0}
    return sdk.chat.completions.create(**asked).choices[0].message.content


def test_chat_and_tokenize(sdk, gateway, plain):
    assert text_for(plain, FIRST) != text_for(plain, SECOND)  # or these tests would be blind
    assert chat(sdk, data_url(FIRST)) == text_for(plain, FIRST)
    assert chat(sdk, data_url(SECOND), data_url(FIRST)) == text_for(plain, SECOND, FIRST)
    _, reply = post(f"{gateway}/tokenize", {"messages": asking(data_url(FIRST))})
    assert reply["tokens"] == plain.prompt_ids(question(WORDS), [FIRST])


def test_a_response_and_one_that_builds_on_it(sdk, plain):
    create = partial(sdk.responses.create, model="eyes", max_output_tokens=COUNT, temperature=0)
    image = {"type": "input_image", "image_url": data_url(FIRST), "detail": "high"}
    parts = [image, {"type": "input_text", "text": WORDS}]
    first = create(input=[{"role": "user", "content": parts}])
    assert first.output_text == text_for(plain, FIRST)
    history = [*question(WORDS), {"role": "assistant", "content": first.output_text}]
    expected = plain.greedy([*history, *question("And?", 0)], [FIRST], COUNT)
    assert create(input="And?", previous_response_id=first.id).output_text == plain.decode(expected)


def test_anthropics_stream_and_count(gateway, plain):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(SECOND)}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": WORDS}]
    asked = {"model": "eyes", "messages": [{"role": "user", "content": parts}]}
    with anthropic.Anthropic(base_url=gateway, api_key="any", max_retries=0) as client:
        count = client.messages.count_tokens(**asked).input_tokens
        greedy = {"temperature": 0}
        with client.messages.stream(**asked, max_tokens=COUNT, extra_body=greedy) as events:
            assert events.get_final_text() == text_for(plain, SECOND)
    assert count == len(plain.prompt_ids(question(WORDS), [SECOND]))


def test_photos_that_pass_the_limit_of_text(sdk, plain):
    noise = np.random.default_rng(0).integers(0, 256, (1000, 1200, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).save(file, "PNG", compress_level=0)
    photos = [file.getvalue()] * 3  # 14 MB in base64
    assert chat(sdk, *map(data_url, photos)) == text_for(plain, *photos)


def test_the_tensor_holds_files_or_data_urls(triton, plain):
    rows = [[FIRST, SECOND], [SECOND, b""], [b"", b""]]
    reply = triton.infer("eyes-unary", messages=[[CHAT]] * 3, images=rows, max_tokens=[[COUNT]] * 3)
    expected = [ids_for(plain, *filter(None, row)) for row in rows]
    assert reply["output_ids"][:, 0].tolist() == expected
    urls = [data_url(FIRST), data_url(SECOND)]
    reply = triton.generate("eyes", messages=CHAT, images=urls, max_tokens=COUNT)
    assert reply["output_ids"] == expected[0]


def test_an_earlier_step_supplies_the_file(triton, plain):
    pixels = np.array(Image.open(io.BytesIO(FIRST)))[None]
    reply = triton.infer("look", pixels=pixels, messages=CHAT, max_tokens=COUNT)
    assert reply["ids"].tolist() == [[ids_for(plain, FIRST)]]


def test_vllms_input(triton, plain):
    prompt = plain.processor.apply_chat_template(question(WORDS), add_generation_prompt=True)
    parameters = json.dumps({"max_tokens": COUNT, "temperature": 0})
    ask = {"text_input": prompt, "sampling_parameters": parameters}
    reply = triton.generate("vllm_model", **ask, image=encoded(FIRST))
    assert reply["text_output"] == prompt + text_for(plain, FIRST)
    assert triton.refusal("vllm_model", **ask, image=encoded(b"no image")).startswith("image")


def test_only_a_named_host_is_fetched_from(sdk, plain, host):
    assert chat(sdk, f"http://{host}/second.png") == text_for(plain, SECOND)
    same_site = host.replace("127.0.0.1", "localhost")
    with pytest.raises(openai.BadRequestError, match=r"image.hosts") as refusal:
        chat(sdk, f"http://{same_site}/second.png")
    assert refusal.value.param == "messages"


def test_a_broken_file_harms_no_other_request(triton, sdk, plain):
    with ThreadPoolExecutor(3) as pool:
        cut = pool.submit(chat, sdk, data_url(FIRST[: len(FIRST) // 2]))
        good = pool.submit(chat, sdk, data_url(SECOND))
        no_image = pool.submit(triton.infer, "eyes-unary", messages=CHAT, images=[b"a.png"])
    assert good.result() == text_for(plain, SECOND)
    with pytest.raises(openai.BadRequestError, match="broken") as refusal:
        cut.result()
    assert refusal.value.param == "messages"
    with pytest.raises(InferenceServerException, match=r"images.*PNG"):
        no_image.result()
