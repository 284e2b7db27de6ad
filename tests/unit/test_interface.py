"""What programs that were written against an earlier release rely on is still there.

tests/releases/dea3ff3.txt has the lines that the functions in PARTS gave in that release.
`test_compatibility.py` compares the metrics, which need a server.
"""

import argparse
import re

import numpy as np
import pytest

from tests.support.releases import ENGINES, unpack
from tests.support.tiny import ROOT
from triton_lm.api.settings import PRECISIONS, Settings
from triton_lm.api.stamp import Stamp
from triton_lm.cli.arguments import make_parser
from triton_lm.cli.config import read_config, read_stamp, write_config
from triton_lm.contracts import FAMILIES, GENERATING, native
from triton_lm.contracts.base import Message
from triton_lm.frontend.input_processor import DEFAULT_MAX_TOKENS
from triton_lm.gateway.app import create_app


def flags():
    (commands,) = [a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for name in action.option_strings or [action.dest]:
                yield f"{command} {name} nargs={action.nargs} default={action.default}"


def settings():
    yield from (f"{name}={value!r}" for name, value in vars(Settings()).items())
    yield from (f"precision {name}" for name in PRECISIONS)


def clients():
    """The models that each family's clients expect."""
    for family, models in FAMILIES.items():
        for name, contract, decoupled in models:
            yield f"{family} {name} contract={contract} decoupled={decoupled}"


def routes():
    paths = create_app("127.0.0.1:1").openapi()["paths"]  # it connects only when it runs
    return [f"{method} {path}" for path, methods in paths.items() for method in methods]


def make():
    """Targets and variables."""
    return re.findall(r"^[\w-]+(?::(?!=)| \?=)", (ROOT / "Makefile").read_text("utf-8"), re.M)


def inputs():
    """Their other names, and their defaults. A family lists those that differ from the native."""
    yield f"an unset max_tokens is {DEFAULT_MAX_TOKENS}"
    yield from (f"{alias} means {name}" for alias, name in native.ALIASES.items())
    defaults = least_request(native.CONTRACT)
    for family, contract in GENERATING.items():
        for name, value in least_request(contract).items():
            if family == "native" or value != defaults[name]:
                yield f"{family} {name}={value!r}"


def least_request(contract):
    """The fields of a request that has only the inputs that it must."""
    declared = {tensor.name for tensor in contract.inputs}
    values = {"text_input": b"a", "INPUT_0": b"a", "INPUT_1": 5}
    if not declared & values.keys():
        values = {"input_ids": 7, "input_lengths": 1, "request_output_len": 5}
    shape = (1, 1) if contract.batched else (1,)
    tensors = {
        name: np.full(shape, value, object if isinstance(value, bytes) else np.int32)
        for name, value in values.items()
        if name in declared
    }
    (request,) = contract.decode(Message(tensors)).requests
    return vars(request)


PARTS = (flags, settings, clients, routes, make, inputs)


@pytest.mark.parametrize("part", PARTS)
def test_nothing_is_lost_or_has_another_default(part):
    text = (ROOT / "tests/releases/dea3ff3.txt").read_text("utf-8")
    released = text.split(f"[{part.__name__}]\n")[1].split("\n\n")[0].splitlines()
    assert released
    assert set(released) - set(part()) == set()


@pytest.mark.parametrize("release", ENGINES)
def test_no_tensor_is_lost_and_new_inputs_are_optional(tmp_path, release):
    stamps = list(unpack(release, tmp_path / "old").iterdir())
    assert len(stamps) >= 6
    for stamp in stamps:
        old = read_config(stamp)
        today = write_config(Stamp(read_stamp(stamp).contract, "engine"), decoupled=False)
        (tmp_path / "config.pbtxt").write_text(today)
        new = read_config(tmp_path)
        assert old.input
        assert [tensor.name for tensor in old.input if tensor not in new.input] == []
        assert all(tensor.optional for tensor in new.input if tensor not in old.input)
        assert [tensor.name for tensor in old.output if tensor not in new.output] == []
        assert new.max_batch_size >= old.max_batch_size
