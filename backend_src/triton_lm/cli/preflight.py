"""Refuses to download weights that this machine cannot load. No torch in this process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import huggingface_hub

from ..api.errors import SetupError
from ..api.settings import Settings
from ..checkpoint.files import is_folder, weight_files
from ..checkpoint.hub import cached

_WORTH_CHECKING = 4 << 30  # a smaller download takes little longer than the check's imports


def require_room_before_download(settings: Settings) -> None:
    """Weights that are here already cost no time, as the load checks before it reads them."""
    if _bytes_to_download(settings) < _WORTH_CHECKING:
        return
    # In a process of its own, since this one would keep torch and a CUDA context while it serves.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        refusal = pool.submit(_refusal, settings).result()
    if refusal:
        raise SetupError(f"{settings.checkpoint!r} was not downloaded, since {refusal}")


def _bytes_to_download(settings: Settings) -> int:
    source = settings.checkpoint
    if is_folder(source):
        return 0
    folder = cached(source, settings.revision)
    present = weight_files(folder) if folder else []
    if present and all(file.is_file() for file in present):
        return 0
    with suppress(Exception):  # the download itself explains what is wrong with the hub
        listing = huggingface_hub.list_repo_tree(source, revision=settings.revision)
        files = [file for file in listing if isinstance(file, huggingface_hub.RepoFile)]
        return max(
            sum(file.size for file in files if file.path.endswith(suffix))
            for suffix in (".safetensors", ".bin")
        )
    return 0


def _refusal(settings: Settings) -> str:
    from ..devices.memory.plan import NoRoomError
    from .fit import open_estimator  # imports torch

    try:
        with open_estimator(settings, None) as estimator:
            estimator.place(estimator.precision(settings.precision))
    except NoRoomError as error:
        return str(error)
    except Exception:  # the load explains any other problem, or finds a way round it
        return ""
    return ""
