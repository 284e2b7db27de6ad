"""The contracts of the models that do not generate: one for each task."""

from .base import Tables, TensorSpec, table

LIST = (-1,)
_OPTIONS = (
    TensorSpec("prompt_name", "STRING"),
    TensorSpec("truncate", "BOOL"),
    TensorSpec("timeout_seconds", "FP32"),
)
_IDS = (TensorSpec("input_ids", "INT32", LIST), TensorSpec("input_lengths", "INT32"))
_COUNT = TensorSpec("num_input_tokens", "INT32")

EMBED = Tables(
    (TensorSpec("text_input", "STRING"), *_IDS, TensorSpec("dimensions", "INT32"), *_OPTIONS),
    (TensorSpec("embedding", "FP32", LIST), _COUNT),
)
RERANK = Tables(
    (TensorSpec("query", "STRING"), TensorSpec("documents", "STRING", LIST), *_OPTIONS),
    (TensorSpec("scores", "FP32", LIST), TensorSpec("num_input_tokens", "INT32", LIST)),
)
CLASSIFY = Tables(
    (*table("STRING", "text_input messages"), *_IDS, *_OPTIONS),
    (
        TensorSpec("label", "STRING"),
        TensorSpec("scores", "FP32", LIST),
        TensorSpec("labels", "STRING", LIST),
        _COUNT,
    ),
)
