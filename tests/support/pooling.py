"""Tiny random checkpoints that embed, rerank or classify, and what their own libraries answer."""

import functools
from tempfile import TemporaryDirectory

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import Tokenizer, processors
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from tests.support.tiny import byte_level_tokenizer, randomized, tiny_config

MAX_LENGTH = 96
PROMPTS = {"query": "Find a passage for this: ", "document": ""}
LABELS = ("bad", "neutral", "good")
TASKS = {
    "bert": "embed",  # mean, normalized
    "xlm-roberta": "embed",  # first token; positions start after the padding's id
    "modernbert": "embed",  # mean without the prompt; local layers
    "distilbert": "embed",  # max and mean, joined
    "qwen3": "embed",  # causal; last token, normalized; prompts
    "dense": "embed",  # a BERT with two dense layers, the last of size 24
    "cross-encoder": "rerank",  # a BERT with token types
    "classifier": "classify",  # a DistilBERT with LABELS
    "reward": "classify",  # a Llama with one label
}

# How each marks one text and a pair, and whether it gives token types.
_BERT_MARKS = ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", True)
_MARKS = {
    "bert": _BERT_MARKS,
    "xlm-roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>", False),
    "modernbert": ("<s> $A </s>", "<s> $A </s> $B </s>", False),
    "distilbert": ("<s> $A </s>", "<s> $A </s> $B </s>", False),
    "qwen3": ("$A </s>", "$A $B </s>", False),
    "llama": ("<s> $A", "<s> $A <s> $B", False),
}
_SIZES = {
    "modernbert": {
        "num_hidden_layers": 3,
        "local_attention": 8,
        "cls_token_id": 1,
        "sep_token_id": 2,
    },
    "distilbert": {"dim": 64, "hidden_dim": 96},
}


def _tokenizer(model_type):
    single, pair, typed = _MARKS[model_type]
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().backend_tokenizer.to_str())
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single, pair=pair, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        model_max_length=MAX_LENGTH,
        model_input_names=["input_ids", *["token_type_ids"] * typed, "attention_mask"],
    )


def save_plain(folder, model_type, auto=AutoModel, **overrides):
    """As transformers saves it, with no file of sentence-transformers."""
    config = tiny_config(model_type, **{**_SIZES.get(model_type, {}), **overrides})
    torch.manual_seed(0)
    randomized(auto.from_config(config)).save_pretrained(folder)
    _tokenizer(model_type).save_pretrained(folder)
    return str(folder)


def save_embedder(folder, model_type, *modules, **options):
    with TemporaryDirectory() as plain:
        transformer = Transformer(save_plain(plain, model_type))
        model = SentenceTransformer(modules=[transformer, *modules], device="cpu", **options)
        model.save(str(folder), create_model_card=False)


def save_pooling(folder, name):
    """Saves the checkpoint that TASKS lists as `name`."""
    head = AutoModelForSequenceClassification
    torch.manual_seed(0)
    if name == "bert":
        save_embedder(folder, name, Pooling(64, "mean"), Normalize())
    elif name == "xlm-roberta":
        save_embedder(folder, name, Pooling(64, "cls"))
    elif name == "modernbert":
        save_embedder(folder, name, Pooling(64, "mean", include_prompt=False), prompts=PROMPTS)
    elif name == "distilbert":
        save_embedder(folder, name, Pooling(64, ("max", "mean")))
    elif name == "qwen3":
        save_embedder(folder, name, Pooling(64, "lasttoken"), Normalize(), prompts=PROMPTS)
    elif name == "dense":
        last = Dense(48, 24, bias=False, activation_function=None)
        save_embedder(folder, "bert", Pooling(64, "mean"), Dense(64, 48), last, Normalize())
    elif name == "cross-encoder":
        with TemporaryDirectory() as plain:
            model = CrossEncoder(save_plain(plain, "bert", head, num_labels=1), device="cpu")
            model.save(str(folder), create_model_card=False)
    elif name == "classifier":
        save_plain(folder, "distilbert", head, id2label=dict(enumerate(LABELS)))
    elif name == "reward":
        save_plain(folder, "llama", head, num_labels=1)
    else:
        raise KeyError(name)
    return str(folder)


@functools.cache
def _loaded(kind, folder):
    return kind(folder, device="cpu", model_kwargs={"dtype": torch.float32})


def embeddings(folder, texts, **options):
    """[texts, size] from sentence-transformers. `options` are those of its `encode`."""
    return _loaded(SentenceTransformer, str(folder)).encode(list(texts), **options)


def rerank_scores(folder, query, documents):
    """[documents] from sentence-transformers, after the checkpoint's activation."""
    pairs = [(query, document) for document in documents]
    return _loaded(CrossEncoder, str(folder)).predict(pairs)


@torch.no_grad()
def class_logits(folder, texts):
    """[texts, labels] from transformers, one text at a time."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    rows = [model(**tokenizer(text, return_tensors="pt")).logits[0] for text in texts]
    return torch.stack(rows).numpy()
