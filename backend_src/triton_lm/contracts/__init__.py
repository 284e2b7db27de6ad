"""Tensor tables and codecs, one module for each family of clients. No torch."""

from typing import NamedTuple

from . import fastertransformer, native, pooling, tensorrt_llm, vllm
from .base import Tables

# By the name that config.pbtxt gives.
GENERATING = {
    "native": native.CONTRACT,
    "fauxpilot-int32": fastertransformer.token_contract("INT32", seed="INT32"),
    "fauxpilot-uint32": fastertransformer.token_contract("UINT32", seed="INT32"),
    "fastertransformer": fastertransformer.token_contract("UINT32", seed="UINT64"),
    "fastertransformer-text": fastertransformer.TEXT_CONTRACT,
    "tensorrt-llm": tensorrt_llm.CONTRACT,
    "vllm": vllm.CONTRACT,
}
POOLING = {"embed": pooling.EMBED, "rerank": pooling.RERANK, "classify": pooling.CLASSIFY}
CONTRACTS: dict[str, Tables] = {**GENERATING, **POOLING}


class ClientModel(NamedTuple):
    name: str  # as the clients expect it
    contract: str
    decoupled: bool = False


FAMILIES = {  # the forwarding models that `build --clients` adds
    "fauxpilot": [
        ClientModel("py-model", "fauxpilot-int32"),
        ClientModel("fastertransformer", "fauxpilot-uint32"),
    ],
    "fastertransformer": [
        ClientModel("fastertransformer", "fastertransformer"),
        ClientModel("ensemble", "fastertransformer-text"),
    ],
    "tensorrt-llm": [ClientModel("ensemble", "tensorrt-llm", decoupled=True)],
    "vllm": [ClientModel("vllm_model", "vllm", decoupled=True)],
}
