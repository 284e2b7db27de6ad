import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        self.tokenizer = Tokenizer.from_pretrained(parameters["checkpoint"]["string_value"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()[:, 0]
        rows = [self.tokenizer.encode(text.decode()).ids for text in texts]
        width = max(map(len, rows))
        ids = np.array([row + [0] * (width - len(row)) for row in rows], np.int32)
        lengths = np.array([[len(row)] for row in rows], np.int32)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("ids", ids), pb_utils.Tensor("lengths", lengths)]
        )
