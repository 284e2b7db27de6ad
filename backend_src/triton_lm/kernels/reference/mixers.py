"""The operations of recurrent mixers, for a packed batch of T tokens and a pool of states."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ..paged import PackedBatch
from ..states import L2_EPSILON, NO_SLOT, TILE, ConvLayer, Gating, RecurrentLayer, StateChunk


def convolve(x: Tensor, layer: ConvLayer, batch: PackedBatch) -> Tensor:
    """x and the result are [T, channels]."""
    y = x.new_zeros(x.shape)
    for chunk in _chunks(batch):
        ring = layer.inputs[chunk.slot]
        rows = slice(chunk.first, chunk.first + chunk.num_tokens)
        earlier = [
            ring[position % len(ring)] if position >= 0 else torch.zeros_like(x[0])
            for position in range(chunk.start - layer.width + 1, chunk.start)
        ]
        windows = torch.stack([*earlier, *x[rows]]).float().unfold(0, layer.width, 1)
        sums = (windows * layer.weight.T).sum(-1) + (0 if layer.bias is None else layer.bias)
        y[rows] = functional.silu(sums) if layer.silu else sums
        for token in range(max(0, chunk.num_tokens - len(ring)), chunk.num_tokens):
            ring[(chunk.start + token) % len(ring)] = x[chunk.first + token]
    return y


def recur(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rates: Tensor,
    log_decays: Tensor | None,
    layer: RecurrentLayer,
    batch: PackedBatch,
) -> Tensor:
    """q and k are [T, key_heads, key_size]. v and the result are [T, heads, value_size].

    For the delta rule, `rates` and `log_decays` are its beta and g, both [T, heads]. For Mamba 2,
    q, k, v and `rates` are its C, B, x and dt, and the decays follow from dt.
    """
    y = layer.empty_output(v).zero_()
    q, k, v, rates = (x.float() for x in (q, k, v, rates))
    if scan := layer.scan:
        rates = functional.softplus(rates + scan.bias).clamp(scan.least_step, scan.most_step)
        log_decays = scan.decay * rates
    else:
        q = _unit(q) * layer.key_size**-0.5
        k = _unit(k)
    assert log_decays is not None
    decays = log_decays.float().exp()

    def for_each_head(x: Tensor) -> Tensor:
        """[key_heads, key_size] -> [heads, key_size, 1]"""
        return x.repeat_interleave(layer.heads // layer.key_heads, 0)[..., None]

    def advanced(state: Tensor, decay: Tensor, key: Tensor, update: Tensor) -> Tensor:
        return decay[:, None, None] * state + for_each_head(key) * update[:, None]

    for chunk in _chunks(batch):
        stored = layer.states[chunk.slot].transpose(1, 2)
        rings = [ring[chunk.slot] for ring in (layer.decays, layer.keys, layer.updates)]
        state = stored.flatten(2) if chunk.start else torch.zeros_like(stored).flatten(2)
        for position in range(chunk.start - chunk.num_accepted, chunk.start):
            state = advanced(state, *(ring[position % len(ring)] for ring in rings))
        for token in range(chunk.num_tokens):
            row = chunk.first + token
            recalled = decays[row, :, None] * (for_each_head(k[row]) * state).sum(1)
            update = rates[row, :, None] * (v[row] if scan else v[row] - recalled)
            state = advanced(state, decays[row], k[row], update)
            skipped = scan.skip[:, None] * v[row] if scan else 0
            y[row] = (for_each_head(q[row]) * state).sum(1) + skipped
            if token < chunk.num_tokens - chunk.num_drafts:
                stored.copy_(state.unflatten(2, (-1, TILE)))
                continue
            for ring, term in zip(rings, (decays[row], k[row], update), strict=True):
                ring[(chunk.start + token) % len(ring)] = term
    return y


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, gating: Gating) -> Tensor:
    """x and the gate are [..., width], and the weight [width]. The gate decides the dtype."""
    factors = functional.silu(gate.float()) if gating.is_silu else gate.float().sigmoid()
    wide = x.float() * factors if gating.is_before_norm else x.float()
    groups = wide.unflatten(-1, (-1, gating.group_size))
    y = functional.rms_norm(groups, [gating.group_size], eps=gating.epsilon).flatten(-2) * weight
    return (y if gating.is_before_norm else y * factors).to(gate.dtype)


def _chunks(batch: PackedBatch) -> Iterator[StateChunk]:
    chunks = map(StateChunk._make, batch.state_chunks.tolist())
    return (chunk for chunk in chunks if chunk.slot != NO_SLOT)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPSILON)
