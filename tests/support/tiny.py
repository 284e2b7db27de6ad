"""Tiny random checkpoints of any architecture, with real tokenizers."""

import functools
import io
from pathlib import Path
from tempfile import TemporaryDirectory

import sentencepiece
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import CONFIG_MAPPING, LlamaTokenizer, PreTrainedTokenizerFast

from tests.support.reference import auto_model

ROOT = Path(__file__).parents[2]
TEXT = (ROOT / "LICENSE").read_text("utf-8")
VOCAB = 512
CONTEXT = 128
WINDOW = 6  # shorter than every test prompt

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    CONTEXT: "max_position_embeddings n_positions max_seq_len context_length",
    64: "hidden_size n_embd d_model word_embed_proj_dim attention_hidden_size embed_dim",
    96: "intermediate_size ffn_dim n_inner d_ff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp",
    32: "moe_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank "
    "shared_intermediate_size mamba_d_head",
    16: "head_dim d_kv v_head_dim linear_key_head_dim linear_value_head_dim "
    "mamba_d_state mamba_chunk_size chunk_size state_size",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim",
    4: "num_attention_heads n_head n_heads num_heads num_local_experts num_experts "
    "n_routed_experts decoder_attention_heads encoder_attention_heads linear_num_value_heads "
    "mamba_n_heads",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers decoder_layers "
    "encoder_layers num_key_value_heads num_experts_per_tok linear_num_key_heads eos_token_id "
    "num_experts_per_token",
    1: "n_group num_expert_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id",
    WINDOW: "sliding_window window_size attention_chunk_size",
}


@functools.cache
def byte_level_tokenizer():
    """Like GPT-2's. It adds no BOS, and has fill-in-the-middle tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<pad>", "<s>", "</s>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


@functools.cache
def sentencepiece_tokenizer():
    """Like Llama 2's: byte fallback, a space before the first word, and BOS."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    with TemporaryDirectory() as folder:
        Path(folder, "tokenizer.model").write_bytes(model.getvalue())
        return LlamaTokenizer.from_pretrained(folder, add_bos_token=True)


def small_sizes(present):
    """For those of a config's keys that are known to be sizes."""
    return {
        name: size for size, names in _SIZES.items() for name in names.split() if name in present
    }


def tiny_config(model_type, **overrides):
    kind = CONFIG_MAPPING[model_type]
    sizes = small_sizes(kind().to_dict())
    for name, part in vars(kind()).items():  # such as a vision-language model's two configs
        if name in kind.sub_configs and getattr(part, "model_type", "") in CONFIG_MAPPING:
            sizes[name] = tiny_config(part.model_type, **overrides.pop(name, {}))
    return kind(**{**sizes, **overrides})


def tiny_model(model_type, **overrides):
    """Weights are large enough that a wrong mask or position changes the tokens."""
    config = tiny_config(model_type, **overrides)
    torch.manual_seed(0)
    return randomized(auto_model(config).from_config(config))


def randomized(model):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(0, 0.15)
            elif name.endswith(("bias", "sinks", "norm.weight")):
                weight.add_(torch.randn_like(weight) * 0.2)
    return model.eval()


def save_tiny(folder, model_type="llama", tokenizer=None, generation=None, **overrides):
    model = tiny_model(model_type, **overrides)
    model.generation_config.update(**(generation or {}))
    model.save_pretrained(folder)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return str(folder)
