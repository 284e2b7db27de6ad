"""Reads an indexer's queries and its heads' weights out of its own forward."""

from typing import Any

import torch
from torch import Tensor

from ....kernels.sparse import Span
from ....loading.self_check import Unsupported


class IndexKeys:
    """What an indexer gets in place of all its cached keys.

    It multiplies its queries by them, applies a ReLU, and sums over its heads with weights. Here
    the product only notes the queries, and gives the identity: as if there were one key for each
    head, which no other head matches. So the scores that it goes on to compute are those weights.
    """

    queries: Tensor  # [T, heads, size]

    def __init__(self, span: Span) -> None:
        self.span = span

    def _same(self, *_: int) -> "IndexKeys":
        return self

    transpose = unsqueeze = float = _same

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:
        if op is not torch.matmul:
            raise Unsupported(f"its indexer applies {op.__name__} to its keys")
        queries, keys = args
        keys.queries = queries[0]
        _, num_tokens, heads, _ = queries.shape
        identity = torch.eye(heads, dtype=queries.dtype, device=queries.device)
        return identity.expand(1, num_tokens, heads, heads)
