"""A random BERT that embeds texts of mixed length on the bare engine, beside transformers."""

from typing import Any

import numpy as np
import torch
from transformers import BertConfig, BertModel

from triton_lm.api.settings import Settings
from triton_lm.engine.startup import open_core

from ..common import timed
from ..retrieval import pooled_vectors
from .checks import as_row, require
from .machine import Workspace
from .reference import DEVICE
from .report import Row

NAME = "path: an encoder that embeds"
_TINY = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96, "vocab_size": 512}
_LIMIT = 0.02  # of the vectors' norm; fp16 explains about 0.002


def check_encoder(workspace: Workspace) -> Row:
    workspace.prepare_process()
    return as_row(NAME, _check, workspace)


@torch.no_grad()
def _check(workspace: Workspace) -> str:
    sizes: dict[str, Any] = {**_TINY, "num_hidden_layers": 2} if workspace.tiny else {}
    torch.manual_seed(0)
    stock: Any = BertModel(BertConfig(**sizes))
    folder = workspace.scratch / "bert"
    stock.save_pretrained(folder)
    stock.to(DEVICE).eval()
    random = np.random.default_rng(0)
    lengths = random.integers(3, 200, 8 if workspace.tiny else 1024)
    prompts = [random.integers(4, 500, length).tolist() for length in lengths]
    hidden = (stock(torch.tensor([prompt], device=DEVICE))[0][0] for prompt in prompts[:8])
    expected = torch.stack([states.mean(0) for states in hidden]).cpu().numpy()
    with open_core(Settings(str(folder), task="embed", precision="fp16")) as core:
        require(not core.executor.info.fallbacks, "; ".join(core.executor.info.fallbacks))
        together = pooled_vectors(core, prompts)[:8]
        alone = np.concatenate([pooled_vectors(core, [x]) for x in prompts[:8]])  # on graphs
        seconds = timed(lambda: pooled_vectors(core, prompts))
    error = max(np.linalg.norm(got - expected) for got in (together, alone))
    share = error / np.linalg.norm(expected)
    require(share < _LIMIT, f"the vectors are off by {share:.2g} of their norm")
    return f"off by {share:.1e} of their norm; {lengths.sum() / seconds:.0f} tokens/s"
