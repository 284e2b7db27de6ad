"""Embed, search, rerank: finds the passages that answer a chat's last question."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from passages import read_passages

EMBEDDER = "all-minilm-l6-v2"
RERANKER = "ms-marco-minilm-l6-v2"
NUM_CANDIDATES = 16  # the embedder finds these, and the reranker reads them
NUM_PASSAGES = 2  # the best of them go into the prompt
BATCH_SIZE = 128
PROMPT = "{passages}\n\nAnswer from the text above. {question}"


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.passages = read_passages(Path(os.environ["RAG_DOCUMENTS"]))

    @cached_property
    def index(self) -> np.ndarray:
        """[passages, dimensions]. The first question makes it: Triton loads models in any order."""
        starts = range(0, len(self.passages), BATCH_SIZE)
        return np.concatenate([embed(self.passages[i : i + BATCH_SIZE]) for i in starts])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        chat = json.loads(pb_utils.get_input_tensor_by_name(request, "messages").as_numpy().item())
        questions = [message for message in chat if message["role"] == "user"]
        if not questions:
            error = pb_utils.TritonError("messages: must hold a message of the user's")
            return pb_utils.InferenceResponse(error=error)
        question = questions[-1]["content"]
        passages = "\n\n".join(self.search(question))
        # In a message, the name of a special token stays text, so no document can forge a turn.
        questions[-1]["content"] = PROMPT.format(passages=passages, question=question)
        return pb_utils.InferenceResponse([strings("informed_messages", [[json.dumps(chat)]])])

    def search(self, question: str) -> list[str]:
        similarities = self.index @ embed([question])[0]  # cosines, as the vectors have length 1
        candidates = [self.passages[i] for i in np.argsort(-similarities)[:NUM_CANDIDATES]]
        scores = rerank(question, candidates)
        return [candidates[i] for i in np.argsort(-scores)[:NUM_PASSAGES]]


def embed(texts: list[str]) -> np.ndarray:
    return call(EMBEDDER, "embedding", text_input=[[text] for text in texts])


def rerank(query: str, documents: list[str]) -> np.ndarray:
    return call(RERANKER, "scores", query=[[query]], documents=[documents])[0]


def call(model: str, output: str, **inputs: list[list[str]]) -> np.ndarray:
    """Asks another model on this Triton, and lets it cut a text that is too long."""
    tensors = [strings(name, rows) for name, rows in inputs.items()]
    tensors.append(pb_utils.Tensor("truncate", np.full((tensors[0].shape()[0], 1), True)))
    response = pb_utils.InferenceRequest(
        model_name=model, inputs=tensors, requested_output_names=[output]
    ).exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return pb_utils.get_output_tensor_by_name(response, output).as_numpy().copy()


def strings(name: str, rows: list[list[str]]) -> Any:
    return pb_utils.Tensor(name, np.array(rows, object))
