"""Chooses a token for every row of a step's logits, on their device, with one download."""

import math
from functools import cache
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from ..output import Token
from ..scheduling.sequence import Batch
from ..transfer import Upload
from . import filters
from .beams import num_candidates
from .edits import Edits
from .generation import Generation

LOWEST_LOG_PROB = -9999.0  # stands for minus infinity, which JSON cannot carry


class Result(NamedTuple):
    token: Token
    finite: bool  # the logits were
    allowed: bool  # some token survived the bans
    candidates: list[tuple[float, Token]]  # a beam's best continuations, with penalized scores


class Sampler:
    """For one step. Built before the forward, so that its arrays share the step's upload."""

    def __init__(self, batch: Batch[Generation], upload: Upload, vocab_size: int) -> None:
        self._upload, self._vocab_size = upload, vocab_size
        self._rows = [(c.sequence, p) for c in batch.chunks for p in c.logit_positions]
        edits = Edits(vocab_size)
        lists: dict[str, list[int]] = {
            n: [] for n in ("scored", "given", "drawn", "beams", "guided")
        }
        for row, (generation, position) in enumerate(self._rows):
            plan = generation.plan
            if position + 1 < len(plan.prompt):
                lists["scored"].append(row)
                lists["given"].append(plan.prompt[position + 1])
                continue
            edits.add(row, generation, position)
            if plan.sampling.temperature:
                lists["drawn"].append(row)
            if plan.request.beam_width > 1:
                lists["beams"].append(row)
            if generation.guide:
                lists["guided"].append(row)
        self._drawn = [self._rows[row] for row in lists["drawn"]]
        self._width = max(
            (num_candidates(self._rows[r][0].plan) for r in lists["beams"]), default=0
        )
        for name, values in lists.items():
            if values:
                upload.put(name, values)
        for name in ("biases", "factors", "penalties"):
            if changes := getattr(edits, name):
                upload.put(name, list(changes))
                upload.put(f"{name}_by", list(changes.values()), np.float32)
        if self._drawn:
            upload.put("sampling", [each.plan.sampling for each, _ in self._drawn], np.float32)
        if lists["guided"]:
            upload.put("masks", [self._rows[r][0].guide.mask() for r in lists["guided"]], np.int32)

    def run(self, logits: Tensor) -> list[Result]:
        if not self._rows:
            return []
        upload, requests = self._upload, [each.plan.request for each, _ in self._rows]
        log_probs = logits.float().log_softmax(-1)
        scores = self._edit(logits[:, : self._vocab_size].float(), log_probs)
        best, ids = scores.max(-1)
        if self._drawn:
            ids[upload.get("drawn")] = self._draw(scores[upload.get("drawn")])
        if "scored" in upload:
            ids[upload.get("scored")] = upload.get("given")

        chosen = log_probs.gather(1, ids[:, None])
        describe = any(request.describe_tokens for request in requests)
        rank = (log_probs > chosen).sum(-1, keepdim=True) + 1 if describe else ids[:, None] * 0
        columns = [ids[:, None], chosen, rank, best[:, None]]
        top = min(self._vocab_size, max(request.num_top_log_probs for request in requests))
        if top:
            columns += reversed(log_probs.topk(top))
        width = min(self._vocab_size, self._width)
        if width:
            values, candidates = scores.topk(width)
            columns += [values, candidates, log_probs.gather(1, candidates)]
        # Token ids are exact in fp32 up to 16 million.
        table = torch.cat([column.float() for column in columns], dim=1).tolist()
        return [
            _result(row, top, width * (request.beam_width > 1), request.num_top_log_probs)
            for row, request in zip(table, requests, strict=True)
        ]

    def _edit(self, logits: Tensor, log_probs: Tensor) -> Tensor:
        upload = self._upload
        if not any(name in upload for name in ("beams", "biases", "factors", "penalties", "masks")):
            return logits
        scores = logits.clone(memory_format=torch.contiguous_format)
        if "beams" in upload:  # beam search penalizes log-probabilities, as transformers does
            scores[upload.get("beams")] = log_probs[upload.get("beams"), : self._vocab_size]
        flat = scores.view(-1)
        if "biases" in upload:
            flat[upload.get("biases")] += upload.get("biases_by")
        if "factors" in upload:
            seen, factor = flat[upload.get("factors")], upload.get("factors_by")
            flat[upload.get("factors")] = torch.where(seen < 0, seen * factor, seen / factor)
        if "penalties" in upload:
            flat[upload.get("penalties")] += upload.get("penalties_by")
        if "masks" in upload:  # [guided rows, vocab / 32], a bit for each allowed token
            bans = embedding(upload.get("masks").view(torch.uint8).int(), _bans(scores.device))
            scores.index_add_(0, upload.get("guided"), bans.flatten(1)[:, : self._vocab_size])
        return scores

    def _draw(self, scores: Tensor) -> Tensor:
        """The Gumbel-max draw. A row's noise depends on its seed and position and nothing else."""
        temperature, k, p, least = self._upload.get("sampling").T
        settings = [generation.plan.sampling for generation, _ in self._drawn]
        scores = scores / temperature[:, None]
        if largest := max(each.top_k for each in settings):
            scores = filters.top_k(scores, k.long(), largest)
        if any(each.top_p < 1 for each in settings):
            scores = filters.top_p(scores, p)
        if any(each.min_p for each in settings):
            scores = filters.min_p(scores, least)
        noise, generator = torch.empty_like(scores), torch.Generator(scores.device)
        for row, (generation, position) in zip(noise, self._drawn, strict=True):
            key = f"{generation.plan.seed} {generation.index} {position}".encode()
            generator.manual_seed(int.from_bytes(blake2b(key, digest_size=8).digest(), "little"))
            row.uniform_(generator=generator)
        return (scores - noise.clamp_(1e-20, 1 - 2**-24).log_().neg_().log_()).argmax(-1)


@cache
def _bans(device: torch.device) -> Tensor:
    """[256, 8]: for each byte of a mask, what to add to its eight tokens' scores."""
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return torch.where(bits == 1, 0.0, -torch.inf).to(device)


def _result(row: list[float], top: int, width: int, wanted: int) -> Result:
    """`row` is id, log_prob, rank, best score; top ids, log_probs; beam scores, ids, log_probs."""
    token, log_prob, rank, best, *rest = row
    if math.isnan(log_prob):
        return Result(Token(0), False, False, [])
    pairs = zip(rest[: min(top, wanted)], rest[top:], strict=False)
    alternatives = tuple((int(i), max(value, LOWEST_LOG_PROB)) for i, value in pairs)

    def described(token: float, log_prob: float, rank: float = 0) -> Token:
        rank = next((n for n, (i, _) in enumerate(alternatives, 1) if i == token), rank)
        return Token(int(token), max(log_prob, LOWEST_LOG_PROB), alternatives, int(rank))

    beams = rest[2 * top :]
    candidates = [
        (beams[i], described(beams[width + i], beams[2 * width + i]))
        for i in range(width)
        if beams[i] > -math.inf
    ]
    return Result(described(token, log_prob, rank), True, best > -math.inf, candidates)
