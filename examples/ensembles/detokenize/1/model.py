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
        ids = pb_utils.get_input_tensor_by_name(request, "ids").as_numpy()
        lengths = pb_utils.get_input_tensor_by_name(request, "lengths").as_numpy()
        texts = np.empty(lengths.shape, object)
        for index, length in np.ndenumerate(lengths):
            texts[index] = self.tokenizer.decode(ids[index][:length].tolist())
        return pb_utils.InferenceResponse([pb_utils.Tensor("text", texts)])
