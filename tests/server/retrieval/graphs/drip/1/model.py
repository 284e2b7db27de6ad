import json
import time

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        sender = request.get_response_sender()
        text = json.loads(request.inputs()[0].as_numpy().item())[-1]["content"]
        inputs = [pb_utils.Tensor("text_input", np.array([text], object))]
        call = pb_utils.InferenceRequest(
            model_name="upper", inputs=inputs, requested_output_names=["text_output"]
        )
        for byte in call.exec().output_tensors()[0].as_numpy().item():
            chunk = pb_utils.Tensor("text_output", np.array([[bytes([byte])]], object))
            sender.send(pb_utils.InferenceResponse([chunk]))
        while text == "wait" and not sender.is_cancelled():  # and no other request is taken
            time.sleep(0.01)
        failure = pb_utils.InferenceResponse(error=pb_utils.TritonError("the tap broke"))
        sender.send(failure if text == "fail" else None, FINAL)
