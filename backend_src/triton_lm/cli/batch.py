"""`triton-lm batch`: checks both files and the checkpoint, and only then loads the weights."""

import argparse
import asyncio
import sys
from importlib.util import find_spec

from ..api.errors import SetupError
from ..api.settings import Settings
from ..batch.identity import model_digest
from ..batch.input_file import open_input
from ..batch.output_file import open_output
from ..frontend.offline import REQUEST_TIMEOUT, offline_load
from .arguments import SETTINGS
from .integrity import require_intact
from .models import default_name, plan_models
from .notes import note
from .pins import resolve_all

_SOME_FAILED = 3  # the exit status. argparse has 2


def batch(args: argparse.Namespace) -> None:
    if not (find_spec("fastapi") and find_spec("tiktoken")):
        raise SetupError("batch needs the gateway's packages; install triton-lm[openai]")
    values = {setting.name: getattr(args, setting.name) for setting in SETTINGS}
    given = {name: value for name, value in values.items() if value is not None}
    name = default_name(args.checkpoint) if args.name is None else args.name
    with open_input(args.input) as requests:
        shared = Settings(**{"request_timeout": REQUEST_TIMEOUT, **given})
        (settings,) = resolve_all(shared, [args.checkpoint], args.task)
        if settings.task not in ("generate", "embed"):
            raise SetupError(f"batch needs a model to generate or embed, not to {settings.task}")
        plan_models([(name, settings)], clients=[], streaming=False)  # it checks the names
        load = offline_load(settings, name)
        with open_output(args.output, requests, model_digest(settings, name)) as output:
            if output.num_answered < requests.num_requests:
                from ..batch.run import run  # imports transformers

                require_intact(settings)
                try:
                    asyncio.run(run(load, args.checkpoint, requests, output))
                except KeyboardInterrupt:
                    note("stopped; run the same command to go on")
                    raise
    counts = f"{output.num_answered} lines, {output.num_failed} of them with an error"
    note(f"{str(args.output)!r} is complete: {counts}")
    if output.num_failed:
        sys.exit(_SOME_FAILED)
