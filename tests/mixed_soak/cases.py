"""The requests of the soak. Each is sent alone first, and then many times among the others."""

import base64
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.support.agent import WEATHER
from tests.support.tiny import TEXT
from tests.support.vision import picture

from .models import CONTEXT, FOLDER_LORAS, STAMPED_LORAS
from .routes import Client, grpc_request

KEYS = {"ann": "soak-key-of-ann-0123456789", "bob": "soak-key-of-bob-0123456789"}
_VARIANTS = 8  # of each kind of request
_WORDS = TEXT.split()
_INVALID = ({"top_p": 2.0}, {"max_tokens": 99999}, {"temperature": -1.0})
_QUESTIONS = ("Weather in Paris?", "Weather in two cities?", "Hello")


@dataclass(eq=False)
class Case:
    kind: str  # a row of the summary
    engine: str
    route: str
    weight: float
    send: Callable  # a method of Client
    arguments: tuple
    ending: str = "answered"  # or "cancelled", or "invalid"
    solo: object = None


def _ids(reply):
    ids = reply.get("output_ids", [])
    return ids if isinstance(ids, list) else [ids]


def _message(reply):
    message = reply["choices"][0]["message"]
    return message["content"], [call["function"] for call in message.get("tool_calls") or ()]


def _choice_event(event):
    (choice,) = event["choices"]
    text = choice["delta"].get("content") if "delta" in choice else choice["text"]
    return text or "", bool(choice["finish_reason"])


def _responses_event(event):
    text = event["delta"] if event["type"] == "response.output_text.delta" else ""
    return text, event["type"] in ("response.completed", "response.incomplete")


def _messages_event(event):
    return event.get("delta", {}).get("text", ""), event["type"] == "message_stop"


# What to compare of a whole reply, and how to read a stream's event.
_READERS = {
    "generate": (_ids, None),
    "generate_stream": (None, lambda event: (_ids(event), bool(event["finish_reason"]))),
    "v1/completions": (lambda reply: reply["choices"][0]["text"], _choice_event),
    "v1/chat/completions": (_message, _choice_event),
    "v1/responses": (lambda reply: [it["content"] for it in reply["output"]], _responses_event),
    "v1/messages": (lambda reply: reply["content"], _messages_event),
    "v1/embeddings": (lambda reply: [it["embedding"] for it in reply["data"]], None),
    "v1/rerank": (lambda reply: [it["relevance_score"] for it in reply["results"]], None),
    "classify": (lambda reply: [it["probs"] for it in reply["data"]], None),
}


class Cases(list):
    """The weights keep the mix cheap: Triton's own routes cost the least."""

    def __init__(self, server, gateway_url):
        self._server = server
        self._gateway_url = gateway_url
        self._rng = random.Random(0)
        for variant in range(_VARIANTS):
            for model, weight in {"plain": 30, "drafted": 8, "hybrid": 12, "seq2seq": 3}.items():
                self._generate(model, weight)
                self._refuse(model)
            for model in ("plain", "drafted", "hybrid"):
                self._chat(model)
                self._cancel(model)
            self._loras()
            self._look(picture(variant))
            self._call_tools(_QUESTIONS[variant % len(_QUESTIONS)], strict=variant % 2 == 0)
            self._pool()
            self._graph()
            self._vectors(variant)

    def _text(self):
        return " ".join(self._rng.choices(_WORDS, k=self._rng.randint(2, 8)))

    def _prompt(self):
        length = self._rng.choice((1, 3, 7, 12, 40))  # the last has a prefix that can be cached
        ids = self._rng.choices(range(6, 500), k=length)
        return {"input_ids": ids, "max_tokens": self._rng.randint(1, 4), "ignore_eos": True}

    def _add(self, kind, model, *rest, **options):
        engine = "plain" if model == "graph" else model.removesuffix("-unary")
        self.append(Case(kind, engine, *rest, **options))

    def _http(self, kind, model, route, body, weight, stream=False, key=None, ending="answered"):
        if route.startswith("generate"):
            url = f"{self._server.address.url}/v2/models/{model}/{route}"
        else:
            url = f"{self._gateway_url}/{route}"
            body = {"model": model, **body}
            key = key or self._rng.choice(list(KEYS.values()))
        if ending == "cancelled":
            how = Client.disconnected, (url, body, key)
        else:
            send = Client.streamed if stream else Client.whole
            how = send, (url, body, key, _READERS[route][stream])
        self._add(kind, model, route, weight, *how, ending=ending)

    def _grpc(self, kind, model, send, values, output, weight, ending="answered"):
        request = grpc_request(self._server, model, values, [output])
        route = "gRPC" if send is Client.infer else "gRPC stream"
        self._add(kind, model, route, weight, send, (request,), ending=ending)

    def _generate(self, model, weight):
        self._http(model, model, "generate", self._prompt(), weight)
        self._http(model, model, "generate_stream", self._prompt(), 2, stream=True)
        self._grpc(model, f"{model}-unary", Client.infer, self._prompt(), "output_ids", 1)
        streaming = self._prompt() | {"stream": True}
        self._grpc(model, model, Client.stream_infer, streaming, "output_ids", 1)
        for stream in (False, True):
            body = {"prompt": self._text(), "max_tokens": 3, "temperature": 0}
            self._http(model, model, "v1/completions", body, 0.5, stream)

    def _chat(self, model):
        for stream in (False, True):
            for route in ("v1/chat/completions", "v1/messages"):
                body = {"messages": _asking(self._text()), "max_tokens": 3, "temperature": 0}
                self._http(model, model, route, body, 0.5, stream)
            # Stored responses would grow the gateway, up to the store's limit.
            body = {"input": self._text(), "max_output_tokens": 3, "temperature": 0, "store": False}
            self._http(model, model, "v1/responses", body, 0.5, stream)

    def _refuse(self, model):
        bad = self._rng.choice(_INVALID)
        invalid = {"ending": "invalid"}
        self._http("invalid", model, "generate", self._prompt() | bad, 1, **invalid)
        values = self._prompt() | bad
        self._grpc("invalid", f"{model}-unary", Client.infer, values, "output_ids", 0.2, **invalid)
        body = {"prompt": self._text()}
        self._http("invalid", model, "v1/completions", body | bad, 0.1, **invalid)
        self._http("invalid", model, "v1/completions", body, 0.2, key="wrong", **invalid)

    def _cancel(self, model):
        endless = {"max_tokens": CONTEXT - 100, "ignore_eos": True, "stream": True}
        values = self._prompt() | endless
        cancelled = {"weight": 0.2, "ending": "cancelled"}
        self._http("cancelled", model, "generate_stream", values, **cancelled)
        self._grpc("cancelled", model, Client.cancelled, values, "output_ids", **cancelled)
        self._http("cancelled", model, "v1/completions", {"prompt": "a", **endless}, **cancelled)

    def _loras(self):
        """One prompt under each, so that a prefix cached under another LoRA would show."""
        ids = self._rng.choices(range(6, 500), k=36)
        prompt = {"input_ids": ids, "max_tokens": 3, "ignore_eos": True}
        for name in ("", *STAMPED_LORAS):
            self._http("stamped LoRAs", "plain", "generate", prompt | {"lora_name": name}, 1.5)
        for name in FOLDER_LORAS:
            self._http("LoRA folder", "plain", "generate", prompt | {"lora_name": name}, 0.5)
        absent = prompt | {"lora_name": "absent"}
        self._http("invalid", "plain", "generate", absent, 0.2, ending="invalid")

    def _look(self, file):
        url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}]
        body = {"messages": _asking(parts), "max_tokens": 4, "temperature": 0}
        self._http("vision", "vision", "v1/chat/completions", body, 1.5)

    def _call_tools(self, question, strict):
        tool = WEATHER | {"function": WEATHER["function"] | {"strict": strict}}
        body = {"messages": _asking(question), "tools": [tool], "temperature": 0}
        self._http("tool calls", "agent", "v1/chat/completions", body, 0.3)

    def _pool(self):
        text = self._text
        tasks = {
            "embedder": ("embedding", "v1/embeddings"),
            "classifier": ("scores", "classify"),
        }
        for model, (output, route) in tasks.items():
            self._grpc(model, model, Client.infer, {"text_input": text()}, output, 16)
            self._http(model, model, route, {"input": [text(), text()]}, 1)
        pairs = {"query": text(), "documents": [text(), text()]}
        self._grpc("reranker", "reranker", Client.infer, pairs, "scores", 12)
        self._http("reranker", "reranker", "v1/rerank", pairs, 1)

    def _graph(self):
        self._http("graph", "graph", "v1/completions", {"prompt": self._text(), "max_tokens": 3}, 2)

    def _vectors(self, seed):
        ask = ("hidden states", "plain-unary", Client.infer)
        self._grpc(*ask, self._prompt(), "hidden_states", 1)
        vectors = np.random.default_rng(seed).standard_normal((1, 3, 64), np.float32)
        self._grpc(*ask, {"input_embeddings": vectors, "max_tokens": 2}, "hidden_states", 1)


def _asking(content):
    return [{"role": "user", "content": content}]
