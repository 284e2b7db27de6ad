"""Shows that each model of a server which has just started works, and how to call it."""

import json
import shlex
from typing import Any

from ..api.errors import SetupError
from .banner import banner
from .health import call, engines, loaded_configs
from .notes import note

_SAMPLES: dict[str, dict[str, Any]] = {  # by task
    "generate": {"text_input": "def fib(n):", "max_tokens": 32, "temperature": 0},
    "embed": {"text_input": "A cat sleeps in the sun."},
    "rerank": {
        "query": "What do pandas eat?",
        "documents": ["Pandas feed on bamboo.", "The train leaves at seven."],
    },
    "classify": {"text_input": "What a lovely day!"},
}


def greet(server_url: str, gateway_url: str) -> None:
    configs = loaded_configs(server_url)
    for name in engines(configs):
        task = configs[name]["parameters"].get("task", {}).get("string_value", "").strip()
        task = task or "generate"
        sample = _SAMPLES[task]
        url = f"{server_url}/v2/models/{name}/generate"
        print(f"\n{name} is ready.\n")
        try:
            print(f"{_shown(task, sample, call(url, sample, timeout=600))}\n")
        except SetupError as error:  # such as a context too short for the sample
            note(f"no sample: {error}")
        print(f"Try it:\n  curl {url} -d {shlex.quote(json.dumps(sample))}")
    print(f"\n{banner(server_url, configs)}\n")
    if gateway_url:
        print(f"OpenAI clients: {gateway_url}/v1")
    print("Ctrl-C stops the server.", flush=True)


def _shown(task: str, sample: dict[str, Any], reply: dict[str, Any]) -> str:
    if task == "generate":
        return f"{sample['text_input']}{reply['text_output']}"
    if task == "embed":
        vector = _listed(reply["embedding"])
        start = ", ".join(f"{value:.3f}" for value in vector[:4])
        return f"{sample['text_input']} -> [{start}, ...] of {len(vector)} dimensions"
    scores = _listed(reply["scores"])
    if task == "classify":
        return f"{sample['text_input']} -> {reply['label']} ({max(scores):.3f})"
    pairs = zip(scores, sample["documents"], strict=True)
    return "\n".join([sample["query"], *(f"{score:8.3f}  {text}" for score, text in pairs)])


def _listed(values: list[float] | float) -> list[float]:
    """Triton's /generate gives a tensor of one element as that element."""
    return values if isinstance(values, list) else [values]
