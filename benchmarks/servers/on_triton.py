"""The model for Triton's Python backend, which is the only one in the PyPI build."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from servers.session import Session


class TritonPythonModel:
    def initialize(self, _: Any) -> None:
        self._session = Session()

    def execute(self, requests: list[Any]) -> list[Any]:
        session = self._session
        parts = [triton.get_input_tensor_by_name(r, session.input).as_numpy() for r in requests]
        outputs = np.split(session(np.concatenate(parts)), np.cumsum(list(map(len, parts)))[:-1])
        return [triton.InferenceResponse([triton.Tensor(session.output, y)]) for y in outputs]
