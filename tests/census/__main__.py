"""Runs a tiny random model of every architecture in transformers beside the stock model.

It writes the tables for the docs, and exits with 1 if any architecture gives a wrong result.
"""

import argparse
import gc
import logging
import multiprocessing
import os
import re
import signal
import sys
import warnings
from collections import defaultdict
from functools import partial
from tempfile import TemporaryDirectory

import torch
import transformers

from tests.census import images, text
from tests.census.outcomes import REFUSED, UNBUILT, WRONG
from tests.support.tiny import ROOT, byte_level_tokenizer
from triton_lm.api.errors import SetupError, first_line

CENSUSES = {"text": text, "images": images}
MOST_SECONDS = 120


def examine(kind, name):
    """The architecture's outcome, and the reason for that."""
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("it took too long"))
    signal.alarm(MOST_SECONDS)
    census = CENSUSES[kind]
    with TemporaryDirectory() as folder:
        try:
            reference = census.build(name, folder)
        except BaseException as error:
            return UNBUILT, first_line(error)
        try:
            return census.examine(folder, reference)
        except SetupError as error:
            return REFUSED, first_line(error)
        except BaseException as error:
            return WRONG, first_line(error)


def take(kind, names):
    """The names by outcome. Each is examined in a process of its own."""
    found = defaultdict(list)
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        results = pool.imap(partial(examine, kind), names)
        for name, (outcome, reason) in zip(names, results, strict=True):
            print(f"{kind:8}{name:32}{outcome:20}{reason}", flush=True)
            found[outcome].append(name)
    return found


def write_table(census, names_by_outcome):
    heading = f"| {census.TITLE} with transformers"
    lines = [f"{heading} {transformers.__version__} | Count | Architectures |", "|---|---|---|"]
    for outcome in census.OUTCOMES:
        names = sorted(names_by_outcome[outcome])
        lines.append(f"| {outcome} | {len(names)} | {' '.join(f'`{name}`' for name in names)} |")
    page = ROOT / "docs/census.md"
    old_table = re.escape(heading) + r".*(\n\|.*)*"
    page.write_text(re.sub(old_table, "\n".join(lines), page.read_text("utf-8")), "utf-8")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.census", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, and leave the docs as they are")
    parser.add_argument("--only", choices=CENSUSES, help="one of the two tables")
    args = parser.parse_args()
    kinds = [args.only] if args.only else list(CENSUSES)
    if unknown := set(args.names).difference(*(CENSUSES[kind].NAMES for kind in kinds)):
        parser.error(f"the census has no {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    os.environ["TRITON_LM_START_CACHE"] = "off"  # so that every check runs
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    byte_level_tokenizer()  # once, for all the processes
    gc.freeze()  # or each load would walk through every imported module
    any_wrong = False
    for kind in kinds:
        census = CENSUSES[kind]
        found = take(kind, [name for name in args.names or census.NAMES if name in census.NAMES])
        any_wrong |= bool(found[WRONG])
        if not args.names:
            write_table(census, found)
    return any_wrong


if __name__ == "__main__":
    sys.exit(main())
