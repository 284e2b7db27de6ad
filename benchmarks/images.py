"""A vision-language model on the bare engine, beside transformers in the same precision.

Times include decoding the files and running the processor, on both sides.
"""

import argparse
import importlib.util
import io
import json
import statistics
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.checkpoint.hub import fetch
from triton_lm.frontend.engine import Engine, complete, open_engine

from .common import spread, timed

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_BATCH = 8
_NEW_TOKENS = 64
_DESCRIBE = "Describe this picture in detail."


class Question(NamedTuple):
    text: str
    file: bytes | None = None

    def messages(self, **image: Any) -> list[dict[str, Any]]:
        parts = [{"type": "image", **image}] if self.file else []
        return [{"role": "user", "content": [*parts, {"type": "text", "text": self.text}]}]


_STORY = Question("Write a long story about a lighthouse keeper.")


class Ours:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def answer(self, questions: Sequence[Question], count: int, salt: str = "") -> list[list[int]]:
        requests = [self.request(question, count, salt) for question in questions]
        return [[token.id for token in row[0].tokens] for row in complete(self.engine, requests)]

    def request(self, question: Question, count: int, salt: str = "") -> Request:
        """With no salt, it gets one of its own and so finds nothing in the caches."""
        return Request(
            messages=tuple(question.messages()),
            images=(question.file,) if question.file else (),
            max_tokens=count,
            temperature=0,
            ignore_eos=True,
            cache_salt=salt or uuid.uuid4().hex,
        )


class Stock:
    def __init__(self, folder: Path, precision: str) -> None:
        self.processor = AutoProcessor.from_pretrained(folder)
        self.processor.tokenizer.padding_side = "left"
        self.model: Any = AutoModelForImageTextToText.from_pretrained(
            folder,
            dtype=_DTYPES[precision],
            device_map="cuda" if torch.cuda.is_available() else "cpu",
        )

    def answer(self, questions: Sequence[Question], count: int) -> list[list[int]]:
        chats = [
            each.messages(image=each.file and Image.open(io.BytesIO(each.file)))
            for each in questions
        ]
        inputs = self.processor.apply_chat_template(
            chats,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        ).to(self.model.device, self.model.dtype)
        ids = self.model.generate(
            **inputs, max_new_tokens=count, do_sample=False, eos_token_id=None
        )
        answers: list[list[int]] = ids[:, inputs["input_ids"].shape[1] :].tolist()
        return answers


class Bench(NamedTuple):
    ours: Ours
    stock: Stock
    questions: list[Question]  # each with another picture
    rounds: int

    def in_turns(self, questions: Sequence[Question], count: int) -> list[list[float]]:
        """Our seconds in each round, and transformers'."""
        rounds = [
            [timed(partial(side.answer, questions, count)) for side in (self.ours, self.stock)]
            for _ in range(self.rounds)
        ]
        return [list(side) for side in zip(*rounds, strict=True)]


def _ratios(tops: Sequence[float], bottoms: Sequence[float]) -> str:
    return spread([top / bottom for top, bottom in zip(tops, bottoms, strict=True)])


def first_token(bench: Bench) -> None:
    ours, stock = bench.in_turns(bench.questions[:1], 1)
    print(f"first token, s: {spread(ours)}; transformers {spread(stock)}")
    print(f"  ours over transformers': {_ratios(ours, stock)}")


def batch(bench: Bench) -> None:
    seconds = bench.in_turns(bench.questions, _NEW_TOKENS)
    ours, stock = ([_BATCH * _NEW_TOKENS / each for each in side] for side in seconds)
    print(f"{_BATCH} at once, tokens/s: {spread(ours)}; transformers {spread(stock)}")
    print(f"  ours over transformers': {_ratios(ours, stock)}")


def second_question(bench: Bench) -> None:
    first = bench.questions[0]
    second = first._replace(text="Which colours does it have?")
    firsts = []
    seconds = []
    for _ in range(bench.rounds):
        salt = uuid.uuid4().hex
        firsts.append(timed(partial(bench.ours.answer, [first], 1, salt)))
        seconds.append(timed(partial(bench.ours.answer, [second], 1, salt)))
    print(f"first token of a second question, s: {spread(seconds)}; of the first {spread(firsts)}")
    print(f"  second over first: {_ratios(seconds, firsts)}")


def _step_to_next_token(engine: Engine, sequence: Any) -> None:
    count = sequence.num_generated
    while sequence.num_generated == count and engine.core.busy:
        engine.step()


def gap(bench: Bench) -> None:
    """Up to the image's first token. A server runs the processor elsewhere, so that is left out."""
    engine = bench.ours.engine
    usual = []
    longest = []
    for _ in range(bench.rounds):
        stream = engine.add(bench.ours.request(_STORY, 4096))
        ((sequence,),) = engine.core.sequences.values()
        next_token = partial(_step_to_next_token, engine, sequence)
        usual.append(1000 * statistics.median(timed(next_token) for _ in range(16)))
        engine.add(bench.ours.request(bench.questions[0], 1))
        gaps = []
        while len(engine.core.sequences) > 1:
            gaps.append(timed(next_token))
        longest.append(1000 * max(gaps))
        engine.outputs.remove(stream)
    print(f"longest gap in a stream beside an image, ms: {spread(longest)}; alone {spread(usual)}")


def _common_length(ours: list[int], theirs: list[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b)
    return next(differences, len(ours))


def agreement(bench: Bench) -> None:
    """transformers answers each question alone."""
    questions = [*bench.questions[:2], _STORY]
    expected = [bench.stock.answer([each], _NEW_TOKENS)[0] for each in questions]
    alone = [bench.ours.answer([each], _NEW_TOKENS)[0] for each in questions]
    together = bench.ours.answer(questions, _NEW_TOKENS)
    for name, answers in (("alone", alone), ("in one batch", together)):
        lengths = list(map(_common_length, answers, expected))
        print(f"equal greedy tokens of {_NEW_TOKENS}, two pictures and a text {name}: {lengths}")
    for answer in alone[:2]:
        print(f"  {bench.stock.processor.decode(answer)!r}")


PARTS: dict[str, Callable[[Bench], None]] = {
    part.__name__: part for part in (first_token, batch, second_question, gap, agreement)
}


def _sample_photos() -> list[Path]:
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise SystemExit("give --pictures, or install scikit-learn for its two photos")
    return sorted(Path(package.origin).parent.glob("datasets/images/*.jpg"))


def _questions(paths: list[Path]) -> list[Question]:
    """If the pictures are too few, they come again with more cut off their edges."""
    questions = []
    for number in range(_BATCH):
        turn, which = divmod(number, len(paths))
        file = io.BytesIO()
        picture = Image.open(paths[which]).convert("RGB")
        ImageOps.crop(picture, 8 * turn).save(file, "JPEG", quality=90)
        questions.append(Question(_DESCRIBE, file.getvalue()))
    return questions


def _link_with_edge(checkpoint: Path, edge: int, folder: Path) -> None:
    """The same checkpoint, whose processor scales a picture's longer side to `edge`."""
    name = "preprocessor_config.json"
    for file in checkpoint.iterdir():
        if file.name != name:
            (folder / file.name).symlink_to(file)
    settings = json.loads((checkpoint / name).read_bytes())
    settings["size"] = {"longest_edge": edge}
    (folder / name).write_text(json.dumps(settings), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--pictures", nargs="+", type=Path, help="by default, scikit-learn's")
    parser.add_argument(
        "--edge", type=int, default=512, help="pixels: 512 is one tile, and the model's own is 2048"
    )
    parser.add_argument("--precision", choices=_DTYPES, default="fp32")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    questions = _questions(args.pictures or _sample_photos())
    with TemporaryDirectory() as folder:
        _link_with_edge(fetch(MODEL, ""), args.edge, Path(folder))
        # No drafts: past its EOS the model repeats itself, which would flatter them.
        settings = Settings(checkpoint=folder, precision=args.precision, speculative_tokens=0)
        with open_engine(settings) as engine:
            bench = Bench(Ours(engine), Stock(Path(folder), args.precision), questions, args.rounds)
            for side in (bench.ours, bench.stock):
                side.answer(questions[:1], 2)  # to warm up
            for name in args.only:
                PARTS[name](bench)


if __name__ == "__main__":
    main()
