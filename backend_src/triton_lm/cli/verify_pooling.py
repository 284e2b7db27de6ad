"""`triton-lm verify` for a model that embeds, reranks or classifies."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..api.errors import RequestError, SetupError
from ..api.pooling import PoolingRequest
from ..api.settings import Settings
from ..checkpoint.hub import fetch
from ..checkpoint.recipe import Recipe, read_recipe
from ..checkpoint.tokenizer import open_tokenizer
from ..devices.machine import give_back_memory
from ..executor.interface import ExecutorInfo
from ..frontend.pooling_engine import open_pooler
from ..loading.hub_kernels import forbid_hub_kernels
from ..quantization.precision import traits_of
from .pooling_reference import PoolingReference, class_for
from .reference import load_reference

_QUERY = "At what temperature does water boil?"


def verify_pooling(settings: Settings, model_dir: Path, texts: Sequence[str]) -> None:
    """The engine and the reference are in memory one at a time."""
    forbid_hub_kernels()
    folder = fetch(settings.checkpoint, settings.revision, str(model_dir))
    recipe = read_recipe(folder, settings.task)
    requests = _requests(settings.task, recipe, texts)
    ours, info, limit = _run_engine(settings, model_dir, requests)
    give_back_memory()
    adapter = None
    if settings.adapter:
        adapter = fetch(settings.adapter, settings.adapter_revision, str(model_dir))
    trust = settings.trust_remote_code
    model = load_reference(folder, adapter, info.vocab_size, trust, partial(class_for, recipe))
    with open_tokenizer(settings, str(model_dir)) as loaded:
        reference = PoolingReference(model, loaded.tokenizer, recipe, limit)
        theirs = torch.stack([reference.answer(request) for request in requests])
    _report(settings.task, info.precision, ours, theirs)


def _requests(task: str, recipe: Recipe, texts: Sequence[str]) -> list[PoolingRequest]:
    # The reference cannot cut a chat as the engine does, keeping the template's ending.
    request = partial(PoolingRequest, truncate=not recipe.chat)
    if task == "rerank":
        return [request(query=_QUERY, documents=(text,)) for text in texts]
    prompted = [request(text_input=_QUERY, prompt_name=name) for name in recipe.prompts]
    return [request(text_input=text) for text in texts] + prompted


def _run_engine(
    settings: Settings, model_dir: Path, requests: list[PoolingRequest]
) -> tuple[Tensor, ExecutorInfo, int]:
    """The results of one batch, and the most tokens that a text may have."""
    with open_pooler(settings, str(model_dir)) as pooler:
        try:
            rows = [torch.tensor(result.values) for result in pooler.run(requests)]
        except RequestError as error:
            raise SetupError(str(error)) from None
        return torch.stack(rows), pooler.core.executor.info, pooler.inputs.limit


def _report(task: str, precision: str, ours: Tensor, theirs: Tensor) -> None:
    """Both are [texts, size]."""
    # An error is a share of the result's length. A score near 0 is no measure of size.
    sizes = theirs.norm(dim=1).clamp(min=1e-12 if task == "embed" else 1)
    errors = (ours - theirs).norm(dim=1) / sizes
    error = float(errors.mean())
    print(f"task              {task}")
    print(f"precision         {precision}")
    print(f"relative error    mean {error:.2g}, max {errors.max():.2g}")
    print(f"largest gap       {(ours - theirs).abs().max():.2g}")
    if task == "embed":
        print(f"lowest cosine     {torch.cosine_similarity(ours, theirs).min():.6f}")
    most_error, _ = traits_of(precision).bounds
    if not error <= most_error:
        raise SetupError(
            f"the results diverge by more than {precision} explains (mean error {most_error}); "
            "try a wider --precision"
        )
    print(
        f"verified: within the bounds of {precision}; against transformers in fp32, "
        f"{len(ours)} results are off by {error:.2g} on average"
    )
