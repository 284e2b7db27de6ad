from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
        loud = np.array([[text.decode().upper() for text in row] for row in texts], object)
        return pb_utils.InferenceResponse([pb_utils.Tensor("answer", loud)])
