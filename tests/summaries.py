"""Compares a real summarizer on Triton with transformers, token for token, with nothing set.

    python -m tests.summaries ARTICLES.txt

The file has one article a line. The default checkpoint is a download of 1.6 GB.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.reference import Reference
from tests.support.server import build, serving


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("articles", type=Path)
    parser.add_argument("--checkpoint", default="facebook/bart-large-cnn")
    args = parser.parse_args()
    articles = [line for line in args.articles.read_text("utf-8").splitlines() if line.strip()]
    with TemporaryDirectory() as folder:
        repository = Path(folder, "repository")
        build(repository, args.checkpoint, "--name", "model", "--precision", "fp32")
        with serving(repository) as server, ThreadPoolExecutor() as clients:
            calls = [clients.submit(server.generate, "model", text_input=a) for a in articles]
            replies = [call.result() for call in calls]

    reference = Reference(args.checkpoint)
    num_equal = 0
    for article, reply in zip(articles, replies, strict=True):
        inputs = reference.tokenizer(article, return_tensors="pt")
        expected = reference.model.generate(**inputs)[0, 1:].tolist()
        is_equal = reply["output_ids"] == expected
        num_equal += is_equal
        verdict = "equal" if is_equal else f"DIFFERS from {reference.decode(expected)!r}"
        sizes = f"{reply['num_input_tokens']} tokens in, {reply['num_output_tokens']} out"
        print(f"{sizes}, {reply['finish_reason']}, {verdict}: {reply['text_output']!r}")
    print(f"{num_equal} of {len(articles)} are equal")
    return 0 if articles and num_equal == len(articles) else 1


if __name__ == "__main__":
    sys.exit(main())
