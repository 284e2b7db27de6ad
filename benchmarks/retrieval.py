"""Embedding or reranking texts of mixed length: through Triton, on the bare engine, and the peers.

Every system gets the texts and tokenizes them. The peers get them in batches sorted by length, of
the size that suits each best. OpenVINO runs if it can be imported.
"""

import argparse
import importlib.util
import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from triton_lm.api.settings import Settings
from triton_lm.engine.core import EngineCore
from triton_lm.engine.request import EngineRequest
from triton_lm.engine.startup import open_core
from triton_lm.executor.step import Pooled

from .common import PROSE, spread, timed, triton

MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_QUERY = "How does a class decide what happens when its attribute is missing?"
_TEXTS_IN_CALL = 32
_CALLS_AT_ONCE = 4
_PEER_BATCHES = (4, 8, 32)

Results = NDArray[np.float32]  # [texts, size]: embeddings, or logits
System = Callable[[list[str]], Results]


class Job(NamedTuple):
    task: str
    precision: str

    @property
    def checkpoint(self) -> str:
        return MODELS[self.task]

    def tokenizing(self) -> Callable[..., Any]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.checkpoint)
        if self.task == "embed":
            return partial(tokenizer)
        return lambda texts, **options: tokenizer([_QUERY] * len(texts), texts, **options)


def mixed_texts(count: int) -> list[str]:
    """From 3 to 130 words, and mostly short."""
    random = np.random.default_rng(0)
    words = [word for word in PROSE.split() if len(word) < 16]
    lengths = random.lognormal(3.5, 0.8, count).clip(3, 130).astype(int)
    starts = random.integers(len(words) - 130, size=count)
    texts = (" ".join(words[at : at + length]) for at, length in zip(starts, lengths, strict=True))
    return [text[:700] for text in texts]


@contextmanager
def through_triton(job: Job) -> Iterator[System]:
    import tritonclient.grpc as grpc

    def strings(name: str, rows: list[list[str]]) -> Any:
        array = np.array(rows, object)
        return grpc.InferInput(name, array.shape, "BYTES").set_data_from_numpy(array)

    def ask(texts: list[str]) -> Any:
        if job.task == "embed":
            inputs = [strings("text_input", [[text] for text in texts])]
            return client.infer("m", inputs).as_numpy("embedding")
        inputs = [strings("query", [[_QUERY]]), strings("documents", [texts])]
        return client.infer("m", inputs).as_numpy("scores").T

    def run(texts: list[str]) -> Results:
        calls = [texts[at : at + _TEXTS_IN_CALL] for at in range(0, len(texts), _TEXTS_IN_CALL)]
        return np.concatenate(list(pool.map(ask, calls)))

    with (
        triton(job.checkpoint, "--precision", job.precision) as server,
        grpc.InferenceServerClient(server.address.target(server.address.grpc_port)) as client,
        ThreadPoolExecutor(_CALLS_AT_ONCE) as pool,
    ):
        yield run


def pooled_vectors(
    core: EngineCore, prompts: list[list[int]], second_starts: list[int] | None = None
) -> Results:
    for number, prompt in enumerate(prompts):
        pooled = Pooled(second_starts[number] if second_starts else len(prompt))
        core.add(EngineRequest(prompt, max_tokens=0, id=number, pooled=pooled))
    vectors = {}
    while core.busy:
        vectors |= {output.request_id: output.vector for output in core.step().sequences}
    return np.stack([np.frombuffer(vectors[i], np.float32) for i in range(len(prompts))])


@contextmanager
def bare_engine(job: Job) -> Iterator[System]:
    tokenize = job.tokenizing()

    def run(texts: list[str]) -> Results:
        tokens = tokenize(texts)
        second_starts = [types.count(0) for types in tokens["token_type_ids"]]
        return pooled_vectors(core, tokens["input_ids"], second_starts)

    with open_core(Settings(job.checkpoint, task=job.task, precision=job.precision)) as core:
        if core.executor.info.fallbacks:
            raise RuntimeError("; ".join(core.executor.info.fallbacks))
        yield run


def sentence_transformers(job: Job) -> Callable[[int, list[str]], Results]:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    options = {"dtype": _DTYPES[job.precision]}
    if job.task == "embed":
        embedder: Any = SentenceTransformer(job.checkpoint, model_kwargs=options)
        return lambda size, texts: embedder.encode(texts, batch_size=size)
    reranker: Any = CrossEncoder(job.checkpoint, model_kwargs=options)
    return lambda size, texts: reranker.predict([(_QUERY, x) for x in texts], batch_size=size)[
        :, None
    ]


class _Exported(torch.nn.Module):
    """The whole computation, as the peer's graph."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._embeds = job.task == "embed"
        with_head = transformers.AutoModelForSequenceClassification
        kind = transformers.AutoModel if self._embeds else with_head
        self.model = kind.from_pretrained(job.checkpoint)

    def forward(self, ids: torch.Tensor, types: torch.Tensor, mask: torch.Tensor) -> Any:
        hidden = (1.0 - mask[:, None, None]) * -1e4  # tracing cannot follow transformers' own mask
        output = self.model(input_ids=ids, token_type_ids=types, attention_mask=hidden)[0]
        if not self._embeds:
            return output
        return torch.nn.functional.normalize((output * mask[..., None]).sum(1))


def openvino(job: Job) -> Callable[[int, list[str]], Results]:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # or its converter reports each use
    library = importlib.import_module("openvino")
    tokenize = job.tokenizing()

    def inputs(texts: list[str], kind: str) -> tuple[Any, ...]:
        tokens = tokenize(texts, padding=True, return_tensors=kind)
        return tokens["input_ids"], tokens["token_type_ids"], tokens["attention_mask"]

    graph = library.convert_model(_Exported(job).eval(), example_input=inputs(["a b", "c"], "pt"))
    precision = {"INFERENCE_PRECISION_HINT": job.precision.replace("fp", "f")}
    compiled = library.compile_model(graph, "CPU", precision)

    def run(size: int, texts: list[str]) -> Results:
        order = np.argsort([len(text) for text in texts])
        batches = np.split(order, range(size, len(texts), size))
        parts = [compiled(inputs([texts[i] for i in batch], "np"))[0] for batch in batches]
        results: Results = np.concatenate(parts)[order.argsort()]
        return results

    return run


def at_best_batch(
    peer: Callable[[int, list[str]], Results], texts: list[str]
) -> tuple[int, System]:
    peer(_PEER_BATCHES[0], texts[:16])
    size = min(_PEER_BATCHES, key=lambda size: timed(partial(peer, size, texts)))
    return size, partial(peer, size)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retrieval", description=__doc__)
    parser.add_argument("--task", choices=MODELS, default="embed")
    parser.add_argument("--precision", choices=_DTYPES, default="fp32")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    job = Job(args.task, args.precision)
    texts = mixed_texts(args.texts)
    lengths = [len(ids) for ids in job.tokenizing()(texts)["input_ids"]]
    print(f"{job.checkpoint} in {job.precision}; tokens in a text: {spread(lengths)}")
    peers = {"sentence-transformers": sentence_transformers(job)}
    if importlib.util.find_spec("openvino") and not torch.cuda.is_available():
        peers["OpenVINO"] = openvino(job)
    with ExitStack() as stack:
        systems = {
            "through Triton": stack.enter_context(through_triton(job)),
            "bare engine": stack.enter_context(bare_engine(job)),
        }
        for name, peer in peers.items():
            size, system = at_best_batch(peer, texts)
            systems[f"{name}, batches of {size}"] = system
        systems["sentence-transformers, its default of 32"] = partial(
            peers["sentence-transformers"], 32
        )
        ours = systems["through Triton"](texts)
        rounds = [[timed(partial(x, texts)) for x in systems.values()] for _ in range(args.rounds)]
        for (name, system), seconds in zip(systems.items(), np.array(rounds).T, strict=True):
            rates = (len(texts) / seconds).tolist()
            ratios = (seconds / np.array(rounds)[:, 0]).tolist()
            alone = statistics.median(timed(partial(system, [_QUERY])) for _ in range(20))
            difference = np.abs(system(texts[:32]) - ours[:32]).max()
            print(f"{name}: texts/s {spread(rates)}; Triton's rate over this {spread(ratios)}")
            print(f"  one short text {1000 * alone:.1f} ms; differs by at most {difference:.1e}")


if __name__ == "__main__":
    main()
