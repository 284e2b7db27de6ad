"""Keeps libraries from downloading kernels from the hub, which is code that they would then run."""

import logging
import os
from functools import cache
from typing import Any

import kernels


@cache
def forbid_hub_kernels() -> None:
    """For the whole process. Call it before anything imports bitsandbytes, as PEFT does."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # transformers' own switch
    get_kernel = kernels.get_kernel

    # bitsandbytes has no switch. On a CPU with bf16, its import asks for a kernel that we would
    # never use, and warns if it does not get it.
    def get_other_kernel(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if "bitsandbytes" in repo_id:
            raise ImportError("triton-lm fetches no kernel from the hub")
        return get_kernel(repo_id, *args, **kwargs)

    kernels.get_kernel = get_other_kernel
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(
        lambda record: "kernels-community" not in record.getMessage()
    )
