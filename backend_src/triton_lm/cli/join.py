"""`triton-lm join`: runs some ranks of a model whose rank 0 is in Triton on another machine."""

import signal
import time
from contextlib import ExitStack
from pathlib import Path

from ..api.errors import SetupError
from ..api.settings import Settings, parse_address
from ..executor.parallel.launch import Member, start_follower
from .config import choose_version, read_stamp
from .pins import download_weights


def join(model_dir: Path, ranks: list[int], version: int | None = None) -> None:
    """Returns once the model is unloaded, and raises if it has failed."""
    model_dir = model_dir.absolute()
    version = choose_version(model_dir, version)
    settings = read_stamp(model_dir, version).source
    if not (isinstance(settings, Settings) and settings.rank_address):
        raise SetupError(
            f"{str(model_dir)!r} holds no engine that spans machines; give a directory that was "
            "stamped with --rank-address"
        )
    wanted = range(settings.local_ranks, settings.tensor_parallel)
    if len(set(ranks)) < len(ranks) or not set(ranks) <= set(wanted):
        raise SetupError(f"--ranks must be distinct, from {wanted[0]} to {wanted[-1]}, got {ranks}")
    download_weights(settings)
    with ExitStack() as stack:
        children = {}
        for index, rank in enumerate(ranks):
            member = Member(rank, index, len(ranks), *parse_address(settings.rank_address))
            # The stamp's own runtime, so that all ranks run the same code.
            child = start_follower(settings, str(model_dir), member, model_dir / str(version))
            children[rank] = stack.enter_context(child)
            stack.callback(child.kill)
        while children:
            time.sleep(0.1)
            for rank, child in list(children.items()):
                if child.poll() == -signal.SIGALRM:  # how a follower ends itself
                    raise SetupError(f"rank {rank} has ended, because rank 0 stopped answering")
                if child.returncode:
                    raise SetupError(f"rank {rank} has ended with the status {child.returncode}")
                if child.returncode == 0:
                    del children[rank]
