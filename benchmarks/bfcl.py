"""Scores tool calls on a sample of the Berkeley Function Calling Leaderboard's cases.

Our server gets each case's messages and tools. Plain transformers gets the prompt from the model's
card. Both decode greedily in bf16, and BFCL's own checker judges both. The cases and the checker
come from `pip install --no-deps bfcl-eval`.
"""

import argparse
import importlib
import json
import random
import re
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jinja2.sandbox
import jsonschema
from huggingface_hub import hf_hub_download

from triton_lm.api.chat import Json
from triton_lm.cli.health import call

from .common import triton

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CATEGORIES = ("simple_python", "multiple", "parallel")
MAX_TOKENS = 256
BATCH_SIZE = 7
_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}

Calls = list[Json]  # each has a name and arguments


class Case(NamedTuple):
    id: str
    category: str
    messages: list[Json]
    functions: list[Json]  # with Python's names for types
    truth: list[Json]

    @property
    def tools(self) -> list[Json]:
        return [{"type": "function", "function": _with_json_types(f)} for f in self.functions]


def _with_json_types(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    converted = {key: _with_json_types(value) for key, value in node.items()}
    if isinstance(kind := node.get("type"), str):
        converted["type"] = _JSON_TYPES.get(kind, kind)
    return converted


def sample(category: str, count: int, seed: int) -> list[Case]:
    def rows(folder: str) -> list[Json]:
        text = (files("bfcl_eval") / folder / f"BFCL_v4_{category}.json").read_text("utf-8")
        return list(map(json.loads, text.splitlines()))

    truths = {row["id"]: row["ground_truth"] for row in rows("data/possible_answer")}
    return [
        Case(row["id"], category, row["question"][0], row["function"], truths[row["id"]])
        for row in random.Random(seed).sample(rows("data"), count)
    ]


def peer_replies(cases: list[Case], cache: Path) -> list[str]:
    """What plain transformers writes. It is slow, so `cache` keeps the replies by case."""
    replies: dict[str, str] = json.loads(cache.read_text()) if cache.exists() else {}
    if missing := [case for case in cases if case.id not in replies]:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        card = Path(hf_hub_download(MODEL, "README.md")).read_text("utf-8")
        (source,) = re.findall(r'system_prompt = Template\("""(.*?)"""\)', card, re.DOTALL)
        prompt = jinja2.sandbox.SandboxedEnvironment().from_string(source)
        tokenizer: Any = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16")
        # Alike cases have prompts and replies of alike lengths, so a batch wastes little.
        missing.sort(key=lambda case: (CATEGORIES.index(case.category), len(str(case.tools))))
        for start in range(0, len(missing), BATCH_SIZE):
            batch = missing[start : start + BATCH_SIZE]
            chats = [
                [
                    {"role": "system", "content": prompt.render(tools=json.dumps(c.tools))},
                    *c.messages,
                ]
                for c in batch
            ]
            inputs = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            ids = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
            for case, row in zip(batch, ids[:, inputs["input_ids"].shape[1] :], strict=True):
                replies[case.id] = tokenizer.decode(row, skip_special_tokens=True)
            cache.write_text(json.dumps(replies, indent=1))
    return [replies[case.id] for case in cases]


def peer_calls(reply: str) -> Calls:
    """As the card says to read a reply: the JSON between its first pair of tags."""
    try:
        listed = json.loads(re.findall("<tool_call>(.*?)</tool_call>", reply, re.DOTALL)[0])
        return [{"name": each["name"], "arguments": dict(each["arguments"])} for each in listed]
    except (LookupError, TypeError, ValueError):
        return []


def our_calls(cases: list[Case]) -> list[Calls]:
    def ask(case: Case) -> Calls:
        body = {"messages": json.dumps(case.messages), "tools": json.dumps(case.tools)}
        url = f"{server.address.url}/v2/models/m/generate"
        reply = call(url, {**body, "max_tokens": MAX_TOKENS, "temperature": 0}, timeout=3600)
        functions = [each["function"] for each in json.loads(reply["tool_calls"])]
        return [f | {"arguments": json.loads(f["arguments"])} for f in functions]

    with triton(MODEL, "--precision", "bf16") as server, ThreadPoolExecutor(2 * BATCH_SIZE) as pool:
        return list(pool.map(ask, cases))


def is_right(case: Case, calls: Calls) -> bool:
    # The checker's table of models imports every vendor's SDK, only to say who rewrites names.
    table: Any = SimpleNamespace(
        MODEL_CONFIG_MAPPING=defaultdict(lambda: SimpleNamespace(underscore_to_dot=False))
    )
    sys.modules["bfcl_eval.constants.model_config"] = table
    checker = importlib.import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")
    output = [{each["name"]: each["arguments"]} for each in calls]
    python = checker.Language.PYTHON
    verdict = checker.ast_checker(case.functions, output, case.truth, python, case.category, MODEL)
    return bool(verdict["valid"])


def fits_its_schema(case: Case, made: Json) -> bool:
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in case.tools}
    validator = jsonschema.Draft202012Validator(schemas.get(made["name"], False))
    return bool(validator.is_valid(made["arguments"]))


def report(system: str, cases: list[Case], answers: list[Calls]) -> None:
    answered = list(zip(cases, answers, strict=True))
    right = [case.category for case, calls in answered if is_right(case, calls)]
    fitting = [fits_its_schema(case, made) for case, calls in answered for made in calls]
    by_category = ", ".join(f"{name} {right.count(name)}" for name in CATEGORIES)
    print(f"{system}: {len(right)} of {len(cases)} cases are right ({by_category})")
    print(f"{system}: {sum(fitting)} of {len(fitting)} calls fit their schemas", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bfcl", description=__doc__)
    parser.add_argument("cache", type=Path, help="a JSON file that keeps transformers' replies")
    parser.add_argument("--cases", type=int, default=14, help="from each category")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=("transformers", "triton-lm"))
    options = parser.parse_args()
    cases = [case for name in CATEGORIES for case in sample(name, options.cases, options.seed)]
    if options.only != "triton-lm":
        report("transformers", cases, list(map(peer_calls, peer_replies(cases, options.cache))))
    if options.only != "transformers":
        report("triton-lm", cases, our_calls(cases))


if __name__ == "__main__":
    main()
