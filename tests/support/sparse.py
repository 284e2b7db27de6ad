"""Tiny models with sparse attention, and random spans for its kernels."""

import torch

from tests.support.tiny import save_tiny
from triton_lm.kernels.blocks import blocks_for
from triton_lm.kernels.paged import empty_blocks
from triton_lm.kernels.sparse import EntryLayer, Span

# A score is exactly 0 where no head matches, and transformers breaks such ties in no stated order.
# With this many heads there are none.
INDEX_HEADS = 24
_INDEXER = {"index_topk": 12, "index_n_heads": INDEX_HEADS, "index_head_dim": 16}
_LATENT = _INDEXER | {"num_key_value_heads": 4, "head_dim": 8}
_SHARED = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
_QWEN = {
    "layer_types": ["linear_attention", "indexed_attention"],
    "hc_lowrank": 8,
    "indexer_budget": 12,
    "indexer_n_heads": INDEX_HEADS,
    "indexer_head_dim": 16,
}
_COMPRESSED = ["compressed_sparse_attention", "heavily_compressed_attention"]
SPARSE = {
    "deepseek_v32": _LATENT,
    "glm_moe_dsa": _LATENT | _SHARED,
    "axk2": _LATENT,
    "hy_v4": _LATENT | _SHARED,
    "dots3_note_text": _LATENT
    | {"layer_types": ["indexed_attention", "sliding_attention"], "swa_head_dim": 16}
    | {f"swa_{name}": 2 for name in ("num_attention_heads", "num_key_value_heads")}
    | {f"swa_{name}": 24 for name in ("q_lora_rank", "kv_lora_rank")}
    | {f"swa_{name}": 8 for name in ("qk_nope_head_dim", "v_head_dim")},
    "qwen4_text": _QWEN,
    "qwen4_moe_text": _QWEN | {"ple_layer_ids": [1], "ngram_vocab_size_base": 100},
    "deepseek_v4": _INDEXER
    | {
        "index_topk": 5,
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "layer_types": ["sliding_attention", *_COMPRESSED],
        "compress_rates": dict(zip(_COMPRESSED, (4, 32), strict=True)),
        "sliding_window": 20,
        "hc_sinkhorn_iters": 2,
        "o_groups": 2,
        "o_lora_rank": 16,
    },
}


FAMILIES = ["deepseek_v32", "qwen4_text", "deepseek_v4"]  # one for each way to choose


def save_sparse(folder, name, budget=0, **changes):
    if budget:
        changes["indexer_budget" if "qwen" in name else "index_topk"] = budget
    return save_tiny(folder, name, **{"max_position_embeddings": 8192} | SPARSE[name] | changes)


def random_span(lengths, shape, dtype, device, value=(0, 0), rate=1):
    """A token for each length, in a sequence of its own. Returns its entries in order too.

    `shape` is (kv_heads, width) and `value` is (size, start). All other memory holds NaN.
    """
    layer = EntryLayer(torch.empty(1, *shape, dtype=dtype, device=device), *value, rate, 0)
    sizes = torch.tensor([blocks_for(length * rate) for length in lengths])
    tables = torch.randperm(int(sizes.sum()) + 1)
    layer.place(empty_blocks(len(tables), layer.block_bytes + 64, device).fill_(255)[:, 64:])
    starts = sizes.cumsum(0) - sizes
    plain = [torch.randn(length, *shape).to(dtype) for length in lengths]
    for start, entries in zip(starts, plain, strict=True):
        last_tokens = torch.arange(len(entries)) * rate + rate - 1
        blocks = tables[start + last_tokens // 16]
        layer.entries[blocks, last_tokens % 16 // rate] = entries.to(device)
    arrays = tables, starts, torch.zeros_like(starts), torch.tensor(lengths)
    return Span(layer, *(x.to(device) for x in arrays)), plain


def check_choose(choose, dtype, device, heads=5, size=24, rate=1):
    """Numbers are small integers, so that scores are exact, and many of them tie."""
    torch.manual_seed(0)
    lengths, budget = [0, 1, 40, 41, 300, 1100], 40
    span, plain = random_span(lengths, (1, size), dtype, device, rate=rate)
    span.layer.entries.round_()
    q = torch.randn(len(lengths), heads, size).round()
    weights = torch.randn(len(lengths), heads).round()
    weights[-2] = -0.0  # all tie
    expected = []
    for query, weight, keys in zip(q, weights, plain, strict=True):
        scores = ((keys[:, 0].float().round() @ query.T).relu() @ weight).tolist()
        best = sorted(range(len(scores)), key=lambda i: (-scores[i], i))[:budget]
        expected.append(sorted(best) + [-1] * (budget - len(best)))
    assert choose(q.to(device), weights.to(device), span, budget, 1200).tolist() == expected

    span.layer.entries.fill_(torch.nan)  # as in the trial of the largest step
    chosen = choose(q.to(device), weights.to(device), span, budget, 1200)[-1].tolist()
    assert len(set(chosen) & set(range(1100))) == budget


# heads, (kv_heads, width), (value_size, value_start), and the rate of a second span
ATTENTIONS = {
    "latent": (20, (1, 40), (32, 0), 0),
    "grouped heads": (6, (2, 44), (20, 24), 1),
    "compressed": (4, (1, 16), (16, 0), 4),
    "heavily compressed": (4, (1, 16), (16, 0), 48),
}


def check_attend(attend, name, dtype, device, lengths=(1, 90, 7)):
    """Each token sees some chosen entries, and in a second span all but the first."""
    torch.manual_seed(0)
    heads, shape, (value_size, value_start), rate = ATTENTIONS[name]
    key_size, budget = value_start or shape[1], 70
    span, plain = random_span(lengths, shape, dtype, device, (value_size, value_start))
    chosen = torch.full((len(lengths), budget), -1, dtype=torch.int32)
    for row, length in zip(chosen, lengths, strict=True):
        row[: min(length, budget)] = torch.randperm(length)[:budget]
    seen = [entries[row[row >= 0]] for entries, row in zip(plain, chosen, strict=True)]
    spans = [span.narrowed_to(chosen.to(device))]
    sinks = None
    if rate:
        span, plain = random_span(lengths, shape, dtype, device, (value_size, value_start), rate)
        spans.append(span._replace(first=span.first + 1, counts=span.counts - 1))
        seen = [torch.cat([some, more[1:]]) for some, more in zip(seen, plain, strict=True)]
        sinks = torch.randn(heads)
    q = torch.randn(len(lengths), heads, key_size).to(dtype)
    got = attend(q.to(device), spans, 0.3, None if sinks is None else sinks.to(device))
    assert got.dtype == dtype
    for query, entries, ours in zip(q.float(), seen, got.cpu().float(), strict=True):
        entries = entries.float().repeat_interleave(heads // shape[0], 1)
        weights = (torch.einsum("hd,nhd->hn", query, entries[..., :key_size]) * 0.3).exp()
        weights /= (weights.sum(1) + (0 if sinks is None else sinks.exp()))[:, None]
        values = entries[..., value_start : value_start + value_size]
        expected = torch.einsum("hn,nhd->hd", weights, values)
        limit = 1e-5 if dtype == torch.float32 else 2e-2
        torch.testing.assert_close(ours, expected, atol=limit, rtol=limit)
