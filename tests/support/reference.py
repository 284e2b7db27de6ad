"""Expected values, from plain transformers."""

import functools

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
PYTHIA = "EleutherAI/pythia-70m"
FLAN = "google/flan-t5-small"


def auto_model(config):
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForCausalLM if is_causal else AutoModelForImageTextToText


def stock_model(checkpoint, **settings):
    """On the CPU. bitsandbytes' 4-bit layers stay off their bf16 kernel, which needs wider ones."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, device_map="cpu", **settings)
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":
            module.support_avx512bf16_for_cpu = False
    return model


class Reference:
    def __init__(self, checkpoint, dtype=torch.float32):
        config = AutoConfig.from_pretrained(checkpoint)
        self.two_stacks, auto = config.is_encoder_decoder, auto_model(config)
        self.model = auto.from_pretrained(checkpoint, dtype=dtype, attn_implementation="eager")
        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint)

    def encode(self, prompt):
        return self.tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)

    def decode(self, ids):
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def generate(self, prompt, count, **settings):
        """Each returned sequence's new ids."""
        ids = torch.tensor([self.encode(prompt)])
        sequences = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            **settings,
        )
        return sequences[:, 1 if self.two_stacks else ids.shape[1] :].tolist()

    def greedy(self, prompt, count, **settings):
        return self.generate(prompt, count, **settings)[0]

    @torch.no_grad()
    def log_probs(self, ids, last=0):
        """[len(ids), vocab] from one plain forward pass, or only that many last rows."""
        trim = {"logits_to_keep": last} if last else {}
        return self.model(torch.tensor([list(ids)]), **trim).logits[0].log_softmax(-1)

    def chosen(self, prompt, new):
        """The log-probability of each of `new` after the prompt."""
        ids = self.encode(prompt)
        rows = self.log_probs(ids + list(new))[len(ids) - 1 : -1]
        return rows[range(len(new)), list(new)].tolist()


reference = functools.cache(Reference)
