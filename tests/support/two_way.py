"""Cases of two-way attention, whose expected values come from torch's own attention."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support.attention import Case

# (cached, new) tokens. The first sequence ends inside a block, and has several tiles.
STEP = [(0, 45), (79, 1), (37, 22)]
# Each takes the number of tokens that follow each token in its chunk, and gives `ahead`.
PATTERNS = {
    "runs": lambda rest: torch.where(rest // 19 % 2 == 1, rest % 19, 0),
    "whole": lambda rest: rest,
    "random": lambda rest: (torch.rand(len(rest)) ** 3 * (rest + 1)).long(),
}
TWO_WAY = {
    "images among text": {"pattern": "runs"},
    "images longer than the window": {"pattern": "runs", "window": 5},
    "an encoder": {"pattern": "whole"},
    "a symmetric window": {"pattern": "whole", "window": 9, "most_ahead": 8},
    "any reach, with ALiBi": {"pattern": "random", "has_alibi": True},
    "any reach, in chunks": {"pattern": "random", "window": 20, "is_chunked": True},
    "a causal layer beside them": {"pattern": "whole", "is_two_way": False},
}


class TwoWayCase(Case):
    def __init__(
        self, pattern, is_two_way=True, most_ahead=0, device="cpu", shapes=STEP, **variant
    ):
        super().__init__(1, 16, device=device, shapes=shapes, heads=(2, 3))
        self.vary(**variant)
        self.layer.softcap = 0.0
        self.layer.sinks = None
        self.layer.is_two_way = is_two_way
        self.layer.most_ahead = most_ahead
        self.ahead = [PATTERNS[pattern](torch.arange(new).flip(0)) for _, new in shapes]
        self.batch.ahead.copy_(torch.cat(self.ahead))

    def expected(self):
        outputs = []
        for (q, k, v), ahead in zip(self.dense, self.ahead, strict=True):
            mask = self._mask(ahead, k.shape[2]).to(q.device)
            outputs.append(scaled_dot_product_attention(q, k, v, mask, enable_gqa=True))
        return torch.cat(outputs, 2).transpose(1, 2)

    def _mask(self, ahead, length):
        layer = self.layer
        keys = torch.arange(length)
        queries = keys[-len(ahead) :, None]
        visible = keys <= queries + ahead[:, None] * layer.is_two_way
        if layer.most_ahead:
            visible &= keys <= queries + layer.most_ahead
        if layer.is_chunked:
            visible &= keys // layer.window >= queries // layer.window
        elif layer.window:
            visible &= keys > queries - layer.window
        slopes = torch.zeros(1) if layer.slopes is None else layer.slopes.cpu()
        return torch.where(visible, -slopes[:, None, None] * (queries - keys).abs(), -torch.inf)
