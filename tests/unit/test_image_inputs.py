"""How images reach a Request, from each API and contract. Nothing here opens a file."""

import base64
import dataclasses
import json

import numpy as np
import pytest

from tests.support.server import build
from tests.unit.test_responses import begin, respond
from triton_lm.api import images
from triton_lm.api.errors import RequestError
from triton_lm.api.images import MAX_IMAGE_BYTES, MAX_IMAGES
from triton_lm.api.request import Request
from triton_lm.api.rules import MAX_JSON_BYTES
from triton_lm.cli.config import read_stamp
from triton_lm.contracts import CONTRACTS, relay
from triton_lm.contracts.base import Message
from triton_lm.gateway.errors import Refusal
from triton_lm.gateway.incoming import _parse_body
from triton_lm.gateway.protocols.anthropic.bodies import MessageBody
from triton_lm.gateway.protocols.completions import ChatBody
from triton_lm.gateway.store import Store

FILE = b"\x89PNG\r\n\x1a\n" + bytes(range(255))  # its base64 has +, / and padding
OTHER = b"\xff\xd8\xff\0other\0"
BASE64 = base64.b64encode(FILE).decode()
URL = f"data:image/png;base64,{BASE64}"
WEB = "https://example.com/a.png"
BARE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def linked(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def decode(contract, **tensors):
    arrays = {name: np.array(value, object) for name, value in tensors.items()}
    return CONTRACTS[contract].decode(Message(arrays))


@pytest.mark.parametrize(
    "part",
    [
        linked(URL),
        linked(URL, detail="low"),
        {"type": "image_url", "image_url": URL},
        {"type": "image", "url": URL},
        {"type": "image", "image": BASE64},
        {"type": "image", "base64": BASE64},
        linked(f"data:;base64,{BASE64}"),
        linked(f"DATA:image/jpeg;name=a.jpg;BASE64,{BASE64.rstrip('=')}"),
        linked(f"data:image/png;base64,{base64.encodebytes(FILE).decode()}"),
        linked(f"data:image/png;base64,{base64.urlsafe_b64encode(FILE).decode()}"),
    ],
    ids=lambda part: json.dumps(part)[9:72],
)
def test_each_form_of_a_part_gives_the_file(part):
    request = Request(messages=[user(text("a"), part)])
    assert (request.messages, request.images) == ((user(text("a"), BARE),), (FILE,))
    assert dataclasses.replace(request) == request


def test_bare_parts_take_the_files_in_order():
    chat = [user(BARE, linked(WEB)), user(text("a"), text("b")), user(linked(URL), BARE)]
    request = Request(messages=chat, images=[OTHER, b"", b"last"])
    assert request.images == (OTHER, WEB, FILE, b"last")
    assert request.messages[1]["content"] == "ab"


def test_files_with_no_parts_open_the_last_message_of_the_user():
    chat = [{"role": role, "content": role} for role in ("user", "user", "tool")]
    request = Request(messages=chat, images=[FILE, OTHER])
    assert request.messages == (chat[0], user(BARE, BARE, text("user")), chat[2])


@pytest.mark.parametrize(
    ("parts", "files", "message"),
    [
        ([linked("/tmp/a.png")], [], "messages: .* no path is read"),
        ([linked("file:///tmp/a.png")], [], "messages: .* no path is read"),
        ([BARE], ["a.png"], "images: .* no path is read"),
        ([BARE | {"path": "a.png"}], [], "messages: an image's path is not read"),
        ([linked(URL.replace("+", "%2B"))], [], "messages: an image has broken base64"),
        ([linked("data:image/png;base64,")], [], "messages: an image is empty"),
        ([linked(URL, detail="original")], [], "messages: .* detail must be one of auto, high"),
        ([BARE | {"url": URL, "base64": BASE64}], [], "messages: an image part needs one URL"),
        ([BARE], [], "messages: 1 image parts have no URL, and images has 0"),
        ([linked(URL)], [FILE], "images: 0 image parts have no URL, and images has 1"),
        ([linked(WEB)] * (MAX_IMAGES + 1), [], f"messages: .* the limit is {MAX_IMAGES}"),
    ],
)
def test_refusals_name_their_field_and_stay_short(parts, files, message):
    with pytest.raises(RequestError, match=f"^{message}") as refusal:
        Request(messages=[user(*parts)], images=files)
    assert len(str(refusal.value)) < 400


def test_sizes_are_refused_before_base64_is_decoded():
    broken = "data:;base64," + "!" * ((MAX_IMAGE_BYTES + 1) * 4 // 3)
    with pytest.raises(RequestError, match=f"an image has {MAX_IMAGE_BYTES + 1} bytes; the limit"):
        Request(text_input="a", images=[broken])
    with pytest.raises(RequestError, match=r"bytes in all; the limit is 50331648"):
        Request(text_input="a", images=[broken, broken])


def test_the_rows_of_a_call_share_the_limit(monkeypatch):
    monkeypatch.setattr(images, "MAX_CALL_IMAGE_BYTES", 2 * len(FILE))
    rows = {"messages": [[json.dumps([user(linked(URL))]).encode()]] * 3}
    assert decode("native", messages=rows["messages"][:2]).names["images"] == "messages"
    with pytest.raises(RequestError, match=f"^messages: the images have {3 * len(FILE)} bytes"):
        decode("native", **rows)


def test_images_do_not_count_as_text():
    photo = FILE * (MAX_JSON_BYTES // len(FILE))
    chat = [user(linked(base64.b64encode(photo).decode()))]
    body = _parse_body(ChatBody, [json.dumps({"messages": chat}).encode()])
    (native,) = decode("native", messages=[[json.dumps(chat).encode()]]).requests
    assert body.ask().requests[0].images == native.images == (photo,)
    assert len(photo) < native.size() < len(photo) + 1000
    with pytest.raises(Refusal, match="without its images"):
        _parse_body(ChatBody, [b'{"metadata": [', b"1," * (MAX_JSON_BYTES // 2), b"1]}"])
    with pytest.raises(RequestError, match=r"^messages: has \d+ characters of text"):
        Request(messages=[user(text("a" * (MAX_JSON_BYTES // 2 + 1)))] * 2)


def test_tensors_hold_files_urls_and_padding():
    rows = [[OTHER, URL.encode()], [WEB.encode(), b""], [b"", b""]]
    call = decode("native", text_input=[[b"a"]] * 3, images=rows)
    assert [request.images for request in call.requests] == [(OTHER, FILE), (WEB,), ()]
    call = decode("vllm", text_input=[b"a"], image=[BASE64.encode(), base64.b64encode(OTHER)])
    assert (call.requests[0].images, call.names["images"]) == ((FILE, OTHER), "image")


def test_the_relay_carries_files_as_they_are():
    requests = [Request(text_input="a", images=files) for files in ([FILE, WEB], [], [OTHER])]
    data = relay.pack_call(relay.Call(requests))
    assert data.endswith(FILE + OTHER)
    assert relay.unpack_call(data).requests == requests
    for wrong in (data[:-1], data + b"a"):
        with pytest.raises(RequestError, match=r"^relay: names \d+ bytes of files"):
            relay.unpack_call(wrong)


def test_a_stored_response_keeps_the_images_of_messages_and_results():
    store = Store()
    image = {"type": "input_image", "image_url": URL, "detail": "high"}
    items = [
        user({"type": "input_text", "text": "a"}, image),
        {"type": "function_call", "call_id": "c", "name": "run", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [image | {"image_url": WEB}]},
    ]
    request, _ = begin(store, previous_response_id=respond(store, input=items)["id"])
    assert request.images == (FILE, WEB)
    assert [m["content"] for m in request.messages[:3]] == [[text("a"), BARE], "", [BARE]]
    with pytest.raises(RequestError, match=r"^input\[0\].content\[0\].file_id: is not supported"):
        begin(input=[user({"type": "input_image", "file_id": "file-1"})])
    with pytest.raises(RequestError, match=r"^input: an assistant's message cannot hold"):
        begin(input=[{"role": "assistant", "content": [image]}])


def test_anthropics_blocks_keep_their_order():
    def read(*messages):
        return MessageBody.read({"max_tokens": 1, "messages": list(messages)}).ask().requests[0]

    sent = BARE | {"source": {"type": "base64", "media_type": "image/gif", "data": BASE64}}
    named = BARE | {"source": {"type": "url", "url": WEB}}
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [sent], "is_error": True}
    calling = {"role": "assistant", "content": [use]}
    request = read(calling, user(result, text("a"), text("b"), named, text("c")))
    assert request.images == (FILE, WEB)
    assert request.messages[1]["content"] == [text("Error: "), BARE]
    assert request.messages[2] == user(text("a\n\nb"), BARE, text("c"))
    with pytest.raises(RequestError, match=r"^messages\[0\].content\[0\].source.type: must be"):
        read(user(BARE | {"source": {"type": "file", "file_id": "a"}}))
    with pytest.raises(RequestError, match=r"transformations.oversized_image: is not supported"):
        read(user(sent | {"transformations": {"oversized_image": "error"}}))


def test_text_only_reaches_the_stamp(tmp_path, tiny):
    build(tmp_path, tiny, "--text-only", "--no-streaming")
    assert read_stamp(tmp_path / "tiny").source.text_only
