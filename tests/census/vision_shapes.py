"""What the guesses at a tiny vision model get wrong."""

from tests.census.shapes import ROPE

# Types that transformers maps to no processor, and a type whose processor they work with.
BORROWED_PROCESSORS = {"cosmos3_omni": "qwen3_vl", "glm_ocr": "glm46v", "glmga": "glm46v"}


def _axes(*sections):
    return {"text_config": {"rope_parameters": ROPE | {"mrope_section": list(sections)}}}


_TILES = {"image_grid_pinpoints": [[112, 224], [224, 112]]}
_SAM = {"global_attn_indexes": [1], "window_size": 4, "output_channels": 16}
# Settings of the config, the image processor ("images") and the processor,
# and what the chat template writes for an image.
OWN = {
    "aria": {
        "config": {
            "vision_config": {"patch_size": 140, "image_size": 980},
            "projector_patch_to_query_dict": {49: 256},
        }
    },
    "aya_vision": {"processor": {"img_size": 112}},
    "cosmos3_edge": {"config": _axes(4, 2, 2)},
    "deepseek_vl_hybrid": {
        "config": {"high_res_vision_config": _SAM},
        "images": {"high_res_size": {"height": 128, "width": 128}},
    },
    "ernie4_5_vl_moe": {
        "config": {"text_config": {"moe_intermediate_size": [32, 32], "moe_num_experts": 8}}
    },
    "granite4_vision": {
        "config": {
            "deepstack_layer_map": [[-1, 0], [-2, 1]],
            "downsample_rate": "4/8",
            "spatial_target_layers": [2],
            "vision_config": {"patch_size": 14, "image_size": 112},
            **_TILES,
        },
        "processor": {"patch_size": 14},
        "images": _TILES,
    },
    "granite_docling": {"processor": {"image_seq_len": 4}},
    "hunyuan_vl": {"placeholder": "<image_start_token><image_token><image_end_token>"},
    "hy_v4_vl": {"config": _axes(2, 1, 1)},
    "idefics2": {"images": {"size": {"shortest_edge": 64, "longest_edge": 256}}},
    "internvl": {"processor": {"image_seq_length": 16}},
    "janus": {"config": {"vq_config": {"base_channels": 32, "channel_multiplier": [1, 1]}}},
    "llava_next": {"config": _TILES, "images": _TILES},
    "llava_next_video": {"config": _TILES, "images": _TILES},
    "llava_onevision": {"config": _TILES, "images": _TILES},
    "llava_onevision1_5": {"images": {"temporal_patch_size": 1}},
    "mllama": {
        "config": {
            "vision_config": {
                "intermediate_layers_indices": [0],
                "num_global_layers": 1,
                "vision_output_dim": 128,
            },
            "text_config": {"cross_attention_layers": [1]},
        }
    },
    "paddleocr_vl": {"config": _axes(4, 2, 2)},
    "paligemma": {"images": {"image_seq_length": 64}},
    "qianfan_ocr": {"processor": {"image_seq_length": 16}, "placeholder": "<image>"},
    "smolvlm": {"processor": {"image_seq_len": 16}},
    "vipllava": {
        "config": {"vision_feature_layers": [-1, -2]},
        "processor": {"vision_feature_select_strategy": "default"},
    },
}
