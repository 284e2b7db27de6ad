import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

SYSTEM = {"role": "system", "content": "Answer in one sentence."}


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        questions = pb_utils.get_input_tensor_by_name(request, "question").as_numpy()[:, 0]
        chats = [[SYSTEM, {"role": "user", "content": text.decode()}] for text in questions]
        messages = np.array([[json.dumps(chat)] for chat in chats], object)
        return pb_utils.InferenceResponse([pb_utils.Tensor("messages", messages)])
