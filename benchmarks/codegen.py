"""Saves random fp16 weights in the shape of CodeGen-350M, the benchmarks' second model."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CodeGenConfig


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.codegen", description=__doc__)
    parser.add_argument("folder")
    folder = parser.parse_args().folder
    config = CodeGenConfig(n_layer=20, n_embd=1024, n_head=16, rotary_dim=32, vocab_size=51200)
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    # CTranslate2 needs a name for every token.
    tokenizer.add_tokens([f"<extra_{i}>" for i in range(config.vocab_size - len(tokenizer))])
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder)


if __name__ == "__main__":
    main()
