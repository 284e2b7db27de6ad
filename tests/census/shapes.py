"""What a tiny language model's config needs beyond the usual small sizes."""

import copy

from tests.engine.test_architectures import ARCHITECTURES, LINEAR
from tests.support.sparse import SPARSE

MOST_WEIGHTS = 30_000_000
# Most configs take one of these. Hybrids need four layers to have one of each type.
SHAPES = [
    {"num_hidden_layers": 4},
    {},
    {"num_key_value_heads": 4},
    {"num_key_value_heads": 4, "head_dim": 8},  # for latent attention
    {"head_dim": 16, "num_key_value_heads": 2},
    {"text_config": {"num_hidden_layers": 4}},
    {"attn_layer_indices": [1]},
    {"layer_types": LINEAR, "num_key_value_heads": 4},
    {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    {"num_hidden_layers": 6, "num_kv_shared_layers": 0},
]
ROPE = {"rope_type": "default", "rope_theta": 1e4}
OWN_SHAPES = ARCHITECTURES | {
    **SPARSE,
    "qwen4_exp_text": SPARSE["qwen4_moe_text"]
    | {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "minimax": {"sliding_window": None},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"],
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 8,
        "index_topk_blocks": 6,
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "zamba": {
        "num_hidden_layers": 6,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "attention_hidden_size": 128,
    },
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"],
        "attention_hidden_size": 128,
        "use_mamba_kernels": False,
    },
    "dory": {
        "num_hidden_layers": 4,
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
    },
    "kolibri1_1": {
        "num_hidden_layers": 6,
        "index_num_heads": 2,
        "index_topk": 16,
        "index_pool_size": 32,
        "index_compression": 4,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
    },
    "zaya": {"num_experts_per_tok": 1},
    **{name: {"unpadded_vocab_size": 512} for name in ("inkling2_text", "inkling2_loop_text")},
}


def shapes_for(name):
    """To be tried in turn."""
    own = {key: it for key, it in OWN_SHAPES.get(name, {}).items() if key != "generation"}
    return copy.deepcopy([own, *SHAPES] if own else SHAPES)
