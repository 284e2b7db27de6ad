"""What a forwarding model, the gateway, a guide, parsing and a cold start each add to a request."""

import http.client
import json
import statistics
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from typing import Any

import psutil

from triton_lm.gateway.server import in_background

from .common import MODEL, free_ports, spread, timed, triton

# A template with reasoning and tools, so that every pattern of the parser is looked for.
TEMPLATE = distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")
CHAT = [{"role": "user", "content": "Tell me a story."}]
TOOLS = [{"type": "function", "function": {"name": "save", "parameters": {"type": "object"}}}]
SCHEMA = {
    "type": "array",
    "minItems": 20,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer"}},
        "required": ["name", "age"],
    },
}


def post(connection: http.client.HTTPConnection, path: str, **body: Any) -> bytes:
    connection.request(
        "POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    response = connection.getresponse()
    if (reply := response.read()) and response.status != 200:
        raise RuntimeError(reply)
    return reply


def medians(rounds: int, *ways: Callable[[], object]) -> list[float]:
    """Interleaved, in milliseconds."""
    samples = [[timed(way) * 1000 for way in ways] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def main() -> None:
    (port,) = free_ports(1)
    with triton(MODEL, "--speculative-tokens=0", f"--chat-template={TEMPLATE}") as server:
        address = server.address
        connection = http.client.HTTPConnection(address.host, address.http_port)
        direct = partial(post, connection, "/v2/models/m/generate", text_input="People as JSON:")
        first, *_, tenth = (timed(partial(direct, max_tokens=16)) for _ in range(10))
        print(f"first request after READY: {first * 1000:.0f} ms; tenth: {tenth * 1000:.0f} ms")

        with in_background(address.target(address.grpc_port), address.host, port):
            gateway = http.client.HTTPConnection(address.host, port)
            base, forwarded, translated = medians(
                300,
                partial(direct, text_input="a", max_tokens=1),
                partial(
                    post, connection, "/v2/models/m-unary/generate", text_input="a", max_tokens=1
                ),
                partial(post, gateway, "/v1/completions", prompt="a", max_tokens=1),
            )
            chat = {"messages": CHAT, "tools": TOOLS}
            as_tensors = {name: json.dumps(value) for name, value in chat.items()}
            native_chat, translated_chat = medians(
                300,
                partial(post, connection, "/v2/models/m/generate", **as_tensors, max_tokens=1),
                partial(post, gateway, "/v1/chat/completions", **chat, max_tokens=1),
            )
            ids = post(gateway, "/tokenize", **chat)
        stubs = psutil.Process(server.process.pid).children()
        size = next(each for each in stubs if "m-unary" in str(each.cmdline())).memory_info().rss
        print(f"one token: {base:.1f} ms")
        print(f"a forwarding model adds {forwarded - base:.1f} ms and {size / 1e6:.0f} MB")
        print(f"the gateway adds {translated - base:.1f} ms")
        print(f"to a chat with tools it adds {translated_chat - native_chat:.1f} ms")

        stream = partial(post, connection, "/v2/models/m/generate_stream", stream=True)
        stream = partial(stream, max_tokens=100, ignore_eos=True)
        plain = partial(stream, input_ids=json.loads(ids)["tokens"])
        ratios = [timed(partial(stream, **as_tensors)) / timed(plain) for _ in range(80)]
        print(f"a rendered and parsed stream takes {spread(ratios)} times as long as a plain one")

        guide = {
            "guided_decoding_guide_type": "json_schema",
            "guided_decoding_guide": json.dumps(SCHEMA),
        }
        free, guided = medians(
            25,
            partial(direct, max_tokens=100, ignore_eos=True),
            partial(direct, max_tokens=100, **guide),
        )
        print(f"a JSON schema adds {guided / free - 1:.1%} to each token")


if __name__ == "__main__":
    main()
