"""The model as an MLServer runtime."""

from typing import Any

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

from servers.session import Session


class OnnxModel(MLModel):
    async def load(self) -> bool:
        self._session = Session()
        return True

    async def predict(self, request: Any) -> Any:
        y = self._session(NumpyCodec.decode_input(request.inputs[0]))
        output = NumpyCodec.encode_output(self._session.output, y)
        return InferenceResponse(model_name=self.name, outputs=[output])
