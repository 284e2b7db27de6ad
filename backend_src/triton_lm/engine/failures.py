"""Tells an exception that ends one request from one that ends the engine."""

import re

import torch

from ..errors import RequestError, as_request_error
from ..text.planning import Plan

_DEVICE_ERROR = re.compile(r"\b(CUDA|CUBLAS|cuBLAS|CUDNN|cuDNN|NCCL|HIP)")


def is_out_of_memory(error: BaseException) -> bool:
    typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    by_cpu_allocator = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return typed or by_cpu_allocator


def is_fatal(error: BaseException) -> bool:
    """After an error of the device, no later step can be trusted."""
    if not isinstance(error, Exception):
        # A panic in Rust, as in llguidance or tokenizers, has no class that can be imported.
        return type(error).__name__ != "PanicException"
    if not isinstance(error, RuntimeError) or is_out_of_memory(error):
        return False
    return isinstance(error, torch.AcceleratorError) or bool(_DEVICE_ERROR.search(str(error)))


def request_error(error: BaseException, plan: Plan) -> RequestError:
    """The ending of the request that caused `error`. A fatal error is raised again."""
    if is_fatal(error):
        raise error
    return too_large(plan) if is_out_of_memory(error) else as_request_error(error)


def too_large(plan: Plan) -> RequestError:
    problem = "this request ran out of memory on its own; shorten it"
    return RequestError(plan.request.prompt_field, problem, "INTERNAL")
