"""The model as every peer runs it. This module needs only ONNX Runtime."""

import os
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


class Session:
    def __init__(self) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(os.environ["PEER_MODEL"], options)
        self.input: str = self._session.get_inputs()[0].name
        self.output: str = self._session.get_outputs()[0].name

    def __call__(self, batch: Any) -> Any:
        return self._session.run([self.output], {self.input: batch})[0]
