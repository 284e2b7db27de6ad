"""No flag is overridden in silence."""

import argparse

import pytest

from triton_lm.api.errors import SetupError
from triton_lm.cli import main as cli
from triton_lm.cli.arguments import make_parser
from triton_lm.cli.process import Address
from triton_lm.cli.triton_flags import check_triton_flags

REQUIRED = {"build": ["m"], "verify": ["m"], "remove": ["m"], "join": ["m", "--ranks=1"]}
REQUIRED["batch"] = ["m", "--input=1", "--output=1"]
REQUIRED["fit"] = ["m"]
REPLACEABLE = {("serve", "--host"), ("serve", "--openai-port")}
REPEATABLE = {(command, "--lora") for command in ("build", "serve", "batch")}  # once for a name


def flags_with_values():
    (commands,) = [a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    for command, parser in commands.choices.items():
        for action in parser._actions:
            if action.option_strings and action.nargs != 0:
                yield command, action.option_strings[0]


def test_every_flag_refuses_a_second_value():
    flags = set(flags_with_values()) - REPLACEABLE - REPEATABLE
    assert {("build", "--adapter"), ("serve", "--clients"), ("gateway", "--port")} < flags
    for command, flag in flags:
        takes_url = flag in ("--url", "--gateway", "--cors-origins")
        first, second = ("http://1", "http://2") if takes_url else "12"
        words = [command, *REQUIRED.get(command, ()), flag, first]
        make_parser().parse_args([*words, flag, first])
        with pytest.raises(
            SetupError, match=f"{flag} was given twice, as '{first}' and '{second}'"
        ):
            make_parser().parse_args([*words, f"{flag}={second}"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("build m --adapter a --adapter b", "--adapter was given twice, as 'a' and 'b'"),
        ("build m --prefix-cache --no-prefix-cache", "--prefix-cache contradicts --no-prefix"),
        ("serve m --http-port 1 -- --http-port=2", "--http-port was given twice"),
        ("serve m -- --grpc-port 1 --grpc-p 2", "--grpc-port was given twice"),
        ("serve m -- --allow-http false", "serve watches Triton over HTTP"),
    ],
)
def test_a_contradiction_gets_one_line(capsys, words, message):
    assert cli.main(words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_users_replace_what_the_makefile_and_the_image_put_first(capsys):
    words = "serve --host 0.0.0.0 --openai-port 8080 m --host ::1 --openai-port 9090"
    args = make_parser().parse_args(words.split())
    assert (args.host, args.openai_port) == ("::1", 9090)
    assert capsys.readouterr().err.splitlines() == [
        "triton-lm: --host ::1 replaces the earlier 0.0.0.0",
        "triton-lm: --openai-port 9090 replaces the earlier 8080",
    ]


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_triton_may_stay_on_loopback_behind_a_public_gateway(capsys, host):
    target = Address(host).target(8000).removesuffix(":8000")
    extra = [f"--http-address={target.strip('[]')}", f"--grpc-address={target}"]
    check_triton_flags(extra, host)
    assert capsys.readouterr().err.splitlines() == [
        f"triton-lm: {flag} replaces the value that serve gives Triton" for flag in extra
    ]
