"""Runs a tiny random model of every causal architecture in transformers beside the stock model.

It writes the table for the docs, and exits with 1 if any architecture gives a wrong result.
"""

import argparse
import copy
import gc
import logging
import multiprocessing
import random
import re
import signal
import sys
import warnings
from collections import defaultdict
from tempfile import TemporaryDirectory

import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.engine.test_architectures import ARCHITECTURES, LINEAR
from tests.support.reference import Reference
from tests.support.sparse import SPARSE
from tests.support.tiny import ROOT, byte_level_tokenizer, randomized, tiny_config
from triton_lm.api.errors import SetupError, first_line
from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.frontend.engine import complete, open_engine

BATCHED, ALONE, REFUSED = "Batched", "One at a time", "Refused"
UNBUILT, WRONG = "Could not be built", "Wrong"
MOST_WEIGHTS, MOST_SECONDS, TOLERANCE = 30_000_000, 120, 2e-3
PROMPTS = [random.Random(length).choices(range(6, 500), k=length) for length in (9, 70, 19)]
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


def build(name, folder):
    """Save the first shape that the stock model can run. BERT and BART are made decoders."""
    own = {key: it for key, it in OWN_SHAPES.get(name, {}).items() if key != "generation"}
    for shape in [own, *SHAPES] if own else SHAPES:
        try:
            config = tiny_config(
                name, **copy.deepcopy(shape), is_decoder=True, is_encoder_decoder=False
            )
            with torch.device("meta"):
                if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_WEIGHTS:
                    raise ValueError("its config does not shrink by the usual keys")
            torch.manual_seed(0)
            model = randomized(AutoModelForCausalLM.from_config(config, dtype=torch.float32))
            model.generation_config = transformers.GenerationConfig()
            model.save_pretrained(folder)
            if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                config.save_pretrained(folder)  # the model kept only the part for text
            byte_level_tokenizer().save_pretrained(folder)
            if not (reference := Reference(folder)).log_probs(PROMPTS[1]).isfinite().any():
                raise ValueError("its logits are not finite")
            return reference
        except Exception as error:
            problem = error
    raise problem


def error_of(reference, prompt, output):
    """How far our log-probabilities are off, or how far our tokens are from the likeliest."""
    tokens, new = output.prompt[1:] + output.tokens, [token.id for token in output.tokens]
    rows = reference.log_probs(prompt + new[:-1])[-len(tokens) :]
    theirs = rows[range(len(tokens)), [token.id for token in tokens]]
    shortfall = (rows.amax(1) - theirs)[-len(new) :]
    return float(
        torch.cat([theirs - torch.tensor([t.log_prob for t in tokens]), shortfall]).abs().max()
    )


def examine(name):
    """The architecture, its outcome, and the reason for that."""
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("it took too long"))
    signal.alarm(MOST_SECONDS)
    with TemporaryDirectory() as folder:
        try:
            reference = build(name, folder)
        except BaseException as error:
            return name, UNBUILT, first_line(error)
        settings = Settings(
            checkpoint=folder, precision="fp32", max_batch_tokens=24, max_sequences=4
        )
        requests = [
            Request(input_ids=p, max_tokens=8, ignore_eos=True, return_prompt_log_probs=i != 1)
            for i, p in enumerate(PROMPTS)
        ]
        try:
            with open_engine(settings) as engine:
                rows, executor = complete(engine, requests), engine.core.executor
            worst = max(error_of(reference, p, o) for p, (o,) in zip(PROMPTS, rows, strict=True))
        except SetupError as error:
            return name, REFUSED, first_line(error)
        except BaseException as error:
            return name, WRONG, first_line(error)
    if not worst <= TOLERANCE:
        return name, WRONG, f"a log-probability is off by {worst:.2g}"
    outcome = BATCHED if executor.runner.name == "packed" else ALONE
    return name, outcome, "; ".join(executor.info.fallbacks)


def table(names_by_outcome):
    lines = [
        f"| Outcome with transformers {transformers.__version__} | Count | Architectures |",
        "|---|---|---|",
    ]
    for outcome in (BATCHED, ALONE, REFUSED, UNBUILT, WRONG):
        names = sorted(names_by_outcome[outcome])
        lines.append(f"| {outcome} | {len(names)} | {' '.join(f'`{name}`' for name in names)} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.census", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, and leave the docs as they are")
    chosen = parser.parse_args().names
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    byte_level_tokenizer()  # once, for all the processes
    gc.freeze()  # or each load would walk through every imported module
    found = defaultdict(list)
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for name, outcome, reason in pool.imap(
            examine, chosen or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        ):
            print(f"{name:32}{outcome:20}{reason}", flush=True)
            found[outcome].append(name)
    if not chosen:
        page = ROOT / "docs/census.md"
        page.write_text(
            re.sub(r"(?s)\| Outcome with.*", "", page.read_text("utf-8")) + table(found), "utf-8"
        )
    return bool(found[WRONG])


if __name__ == "__main__":
    sys.exit(main())
