"""The census of causal language models."""

import random

import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.census.outcomes import ALONE, BATCHED, REFUSED, UNBUILT, WRONG, error_of, outcome_of
from tests.census.shapes import MOST_WEIGHTS, shapes_for
from tests.support.reference import Reference
from tests.support.tiny import byte_level_tokenizer, randomized, tiny_config
from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.frontend.engine import complete, open_engine

TITLE = "Outcome"
NAMES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
OUTCOMES = (BATCHED, ALONE, REFUSED, UNBUILT, WRONG)
PROMPTS = [random.Random(length).choices(range(6, 500), k=length) for length in (9, 70, 19)]


def build(name, folder):
    """Save the first shape that the stock model can run. BERT and BART are made decoders."""
    for shape in shapes_for(name):
        try:
            config = tiny_config(name, **shape, is_decoder=True, is_encoder_decoder=False)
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


def examine(folder, reference):
    """The outcome, and the reason for it."""
    settings = Settings(checkpoint=folder, precision="fp32", max_batch_tokens=24, max_sequences=4)
    requests = [
        Request(input_ids=p, max_tokens=8, ignore_eos=True, return_prompt_log_probs=i != 1)
        for i, p in enumerate(PROMPTS)
    ]
    with open_engine(settings) as engine:
        rows = complete(engine, requests)
        executor = engine.core.executor
    errors = []
    for prompt, (output,) in zip(PROMPTS, rows, strict=True):
        new = [token.id for token in output.tokens]
        errors.append(error_of(output, reference.log_probs(prompt + new[:-1])))
    return outcome_of(executor, errors)
