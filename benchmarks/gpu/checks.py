"""Checks of one served model against transformers. Each returns what it found, or raises."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from triton_lm.api.errors import first_line

from .client import Json, events, post, request
from .reference import ERROR_LIMIT, log_probs, mean_error, of_tokens, rounded_as
from .report import Row
from .server import Server

PROMPT = "The capital of France is"
# Rounding can tip a near tie, since the log-probabilities of both tokens have their error.
_NEAR_TIE = 2 * ERROR_LIMIT
_DRAWS = 1024
_DRAWS_IN_A_REQUEST = 256
# The share of the draws that may land in other bins than expected. Chance alone gives 0.03.
_DISTANCE_LIMIT = 0.1
_BINS = 6
_CANCEL_SECONDS = 20


class Mismatch(Exception):
    pass


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Mismatch(problem)


def as_row(name: str, check: Callable[..., str], *arguments: Any) -> Row:
    try:
        return Row(name, {"found": check(*arguments)})
    except Exception as error:  # whatever one check meets, the others still run
        return Row(name, problems=[f"{type(error).__name__}: {first_line(error)}"])


def as_list(output: Any) -> list[Any]:
    """`/generate` writes an output of one element as a scalar."""
    return output if isinstance(output, list) else [output]


def uncached() -> Json:
    """Without the prefix cache, equal requests on an idle model are rounded alike."""
    return {"cache_salt": uuid.uuid4().hex}


@dataclass
class Subject:
    """A served model, which is named after its precision, and the same one in transformers."""

    server: Server
    precision: str
    stock: Any
    tokenizer: Any

    @property
    def prompt_ids(self) -> list[int]:
        return self.tokenizer.encode(PROMPT)

    def generate(self, **inputs: Any) -> Json:
        body = {"text_input": PROMPT, "ignore_eos": True, **uncached(), **inputs}
        return post(self.server.triton(self.precision), body)

    def stream(self, **inputs: Any) -> list[Json]:
        body = {"text_input": PROMPT, "ignore_eos": True, "stream": True, **inputs}
        with request(self.server.triton(self.precision, "generate_stream"), body) as response:
            return list(events(response))

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def expected(self, prompt: Sequence[int], answer: Sequence[int]) -> Tensor:
        with rounded_as(self.stock, self.precision):
            return log_probs(self.stock, prompt, answer)

    def require_greedy(self, prompt: Sequence[int], answer: Sequence[int], text: str) -> str:
        """transformers scores our answer, so one near tie does not spoil all later tokens."""
        rows = self.expected(prompt, answer)
        shortfalls = rows.amax(1) - of_tokens(rows, answer)
        worst = float(shortfalls.max())
        require(worst <= _NEAR_TIE, f"a token is {worst:.3f} below transformers' likeliest")
        require(text == self.decode(answer), f"the text {text!r} is not that of its tokens")
        ties = int(shortfalls.count_nonzero())
        return f"{len(answer) - ties} tokens are transformers', and {ties} are near ties"

    def greedy_text(self, prompt: Sequence[int], count: int, ignore_eos: bool) -> str:
        """An answer that transformers has confirmed, for routes that give no ids."""
        body = {"input_ids": prompt, "max_tokens": count, "ignore_eos": ignore_eos, **uncached()}
        reply = post(self.server.triton(self.precision), body)
        self.require_greedy(prompt, as_list(reply["output_ids"]), reply["text_output"])
        return reply["text_output"]

    def chat_ids(self, messages: list[Json]) -> list[int]:
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def joined(chunks: list[Json]) -> tuple[list[int], str]:
    ids = [token for chunk in chunks for token in as_list(chunk["output_ids"])]
    return ids, "".join(chunk["text_output"] for chunk in chunks)


def greedy_text(subject: Subject) -> str:
    reply = subject.generate(max_tokens=32, temperature=0)
    ids = reply["output_ids"]
    require((len(ids), reply["finish_reason"]) == (32, "length"), f"it ended at token {len(ids)}")
    return subject.require_greedy(subject.prompt_ids, ids, reply["text_output"])


def stops(subject: Subject) -> str:
    ids = subject.generate(max_tokens=8)["output_ids"]
    whole = subject.decode(ids)
    edge = len(subject.decode(ids[:4]))
    stop = whole[edge - 2 : edge + 2]  # it begins inside one token and ends inside the next
    reply = subject.generate(max_tokens=32, stop_words=[stop])
    text = reply["text_output"]
    require(reply["finish_reason"] == "stop", f"it went past {stop!r}")
    require(text == whole.partition(stop)[0], f"{whole!r} was cut at {stop!r} to {text!r}")
    stopped = as_list(reply["output_ids"])
    subject.require_greedy(subject.prompt_ids, stopped, subject.decode(stopped))
    return f"it ends before {stop!r}, after {len(stopped)} tokens"


def _sharpened(subject: Subject) -> tuple[float, Tensor]:
    """A temperature that gives the likeliest first token 30%, and the logits divided by it.

    A random model is so flat that at a usual temperature no token would be drawn twice.
    """
    (scores,) = subject.expected(subject.prompt_ids, [0])
    candidates = np.geomspace(2, 0.001, 200).tolist()
    chosen = next(value for value in candidates if (scores / value).softmax(0).max() >= 0.3)
    return chosen, scores / chosen


def _draw(subject: Subject, **sampling: float) -> Tensor:
    drawn = []
    for seed in range(0, _DRAWS, _DRAWS_IN_A_REQUEST):
        many = {"num_return_sequences": _DRAWS_IN_A_REQUEST, "seed": seed}
        drawn += subject.generate(max_tokens=1, **many, **sampling)["output_ids"]
    return torch.tensor(drawn)


def _require_distribution(drawn: Tensor, logits: Tensor) -> str:
    """By total variation distance, with a bin for each of the likeliest and one for the rest."""
    expected, likeliest = logits.softmax(0).topk(_BINS)
    excess = (drawn[:, None] == likeliest).float().mean(0) - expected
    distance = float(excess.abs().sum() + excess.sum().abs()) / 2
    found = f"{len(drawn)} draws are {distance:.3f} from transformers' distribution"
    require(distance <= _DISTANCE_LIMIT, found)
    return found


def temperature(subject: Subject) -> str:
    chosen, logits = _sharpened(subject)
    return _require_distribution(_draw(subject, temperature=chosen), logits)


def top_p(subject: Subject) -> str:
    chosen, logits = _sharpened(subject)
    # The nucleus ends at a wide gap, so that rounding cannot change which tokens it holds.
    best = logits.softmax(0).topk(_BINS).values
    last = 1 + int((best[1:-1] / best[2:]).argmax())
    share = float(best[:last].sum() + best[last] / 2)
    drawn = _draw(subject, temperature=chosen, top_p=share)

    def nucleus(size: float) -> Tensor:
        return TopPLogitsWarper(size)(None, logits[None])[0]

    outside = int(nucleus(share + ERROR_LIMIT)[drawn].isinf().sum())
    require(not outside, f"{outside} draws are outside the nucleus")
    return _require_distribution(drawn, nucleus(share))


def logprobs(subject: Subject) -> str:
    reply = subject.generate(max_tokens=32, num_top_log_probs=5, return_prompt_log_probs=True)
    first, *scored = subject.prompt_ids + reply["output_ids"]
    rows = subject.expected([first], scored)
    top_ids = torch.tensor(reply["top_ids"]).view(32, 5)
    chosen = reply["prompt_log_probs"] + reply["output_log_probs"]
    errors = [
        mean_error(chosen, of_tokens(rows, scored)),
        mean_error(reply["top_log_probs"], rows[-32:].gather(1, top_ids).flatten()),
        mean_error(reply["top_log_probs"], rows[-32:].topk(5).values.flatten()),
    ]
    found = f"the error is {errors[0]:.4f}, and {max(errors[1:]):.4f} in the top five"
    require(all(error <= ERROR_LIMIT for error in errors), found)
    return found


def stream(subject: Subject) -> str:
    chunks = subject.stream(max_tokens=256)
    ids, text = joined(chunks)
    require(len(ids) == 256, f"{len(ids)} of 256 tokens came")
    require(len(chunks) > 1, "it came in one chunk")
    return f"in {len(chunks)} chunks, {subject.require_greedy(subject.prompt_ids, ids, text)}"


def ensemble(subject: Subject) -> str:
    """The example `ask`, which adds a system message and puts the answer in capitals."""
    route = subject.server.triton(f"ask-{subject.precision}")
    answer = post(route, {"question": PROMPT, "max_tokens": 8})["answer"]
    system = {"role": "system", "content": "Answer in one sentence."}
    prompt = subject.chat_ids([system, {"role": "user", "content": PROMPT}])
    expected = subject.greedy_text(prompt, 8, ignore_eos=False).upper()
    require(answer == expected, f"it answered {answer!r}, not {expected!r}")
    return f"it answered {answer!r}"


def gateway(subject: Subject) -> str:
    shared = {"model": subject.precision, "max_tokens": 8, "ignore_eos": True}
    body = {"prompt": PROMPT, **shared, **uncached()}
    text = post(subject.server.gateway("completions"), body)["choices"][0]["text"]
    expected = subject.greedy_text(subject.prompt_ids, 8, ignore_eos=True)
    require(text == expected, f"the completion is {text!r}, not {expected!r}")

    messages = [{"role": "user", "content": PROMPT}]
    body = {"messages": messages, "stream": True, **shared, **uncached()}
    with request(subject.server.gateway("chat/completions"), body) as response:
        text = "".join(event["choices"][0]["delta"]["content"] for event in events(response))
    expected = subject.greedy_text(subject.chat_ids(messages), 8, ignore_eos=True)
    require(text == expected, f"the chat's stream is {text!r}, not {expected!r}")
    return "a completion and a streamed chat are transformers'"


def cancellation(subject: Subject) -> str:
    server, model = subject.server, subject.precision
    endless = {"max_tokens": 8000, "ignore_eos": True, "temperature": 1, "stream": True}
    requests = {
        server.triton(model, "generate_stream"): {"text_input": PROMPT, **endless},
        server.gateway("completions"): {"model": model, "prompt": PROMPT, **endless},
    }

    def cancelled() -> float:
        return server.metric("requests_total", model, outcome="cancelled")

    def is_busy() -> bool:
        return any(server.metric(gauge, model) for gauge in ("requests_running", "kv_cache_usage"))

    wanted = cancelled() + len(requests)
    for route, body in requests.items():
        with request(route, body) as response:
            next(events(response))
    start = time.monotonic()
    while cancelled() != wanted or is_busy():
        require(time.monotonic() - start < _CANCEL_SECONDS, "a disconnect did not cancel its work")
        time.sleep(0.05)
    seconds = time.monotonic() - start
    subject.greedy_text(subject.prompt_ids, 8, ignore_eos=True)
    return f"disconnects from Triton and the gateway emptied the cache within {seconds:.1f} s"


CHECKS = {
    "greedy text": greedy_text,
    "stops": stops,
    "temperature": temperature,
    "top-p": top_p,
    "logprobs": logprobs,
    "stream": stream,
    "ensemble": ensemble,
    "gateway": gateway,
    "cancellation": cancellation,
}
