import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        text = request.inputs()[0].as_numpy().item().decode().upper()
        output = pb_utils.Tensor("text_output", np.array([text], object))
        return [pb_utils.InferenceResponse([output])]
