"""A calibrated model in this process."""

import os
from pathlib import Path
from typing import Any, Self

from guard.backends.onnx_runtime import OnnxGraph, takes_missing_values
from guard.bundle.folder import MODEL, PROBES, Bundle, read_bundle
from guard.bundle.manifest import Manifest
from guard.detection.detector import Detector
from guard.detection.rules import Rules
from guard.detection.verdicts import Verdicts
from guard.errors import GuardError, one_line
from guard.tensors import Array


class Predictor:
    """A backend and a detector, warmed up. This is the one function that is ever served."""

    def __init__(self, bundle: Bundle, device: str = "cpu") -> None:
        self.manifest: Manifest = bundle.manifest
        self._backend = OnnxGraph(
            bundle.files[MODEL], fixed_batch=self.manifest.model.fixed_batch, device=device
        )
        self._takes_missing_values = takes_missing_values(bundle.files[MODEL])
        self._detector = Detector(bundle, device)
        self.rules: Rules = self._detector.rules
        try:
            probes = self.manifest.model.input.coerce(bundle.arrays(PROBES)["input"])
            for batch in (probes, probes[:1]):
                self.predict(batch)
        except Exception as error:
            raise GuardError(
                f"the bundle fails on its own probes ({one_line(error)}); "
                "restore its manifest.json or calibrate again"
            ) from error

    def check(self, batch: Array) -> None:
        """Refuse values for which the model has no answer."""
        if not self._takes_missing_values:
            self.manifest.model.input.check_finite(batch)

    def predict(self, batch: Array, eps: float | None = None) -> Verdicts:
        """`batch` is already checked against the model's input."""
        rule = self.rules.at(eps)
        return self._detector.detect(batch, self._backend.run(batch), rule)

    def logits(self, batch: Array) -> Array:
        return self._backend.run(batch)[self.manifest.model.logits_tensor]


class Guard:
    """A model that flags its own brittle predictions. Get one from `Guard.load`.

    One instance may be shared between threads.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._preprocessing = predictor.manifest.preprocessing

    @classmethod
    def load(cls, bundle: str | os.PathLike[str], *, device: str = "cpu") -> Self:
        """Open the folder that calibration wrote. `device` is cpu or cuda."""
        return cls(Predictor(read_bundle(Path(bundle)), device))

    def prepare(self, data: Any) -> Array:
        """Turn rows like the calibration's data, such as uint8 images, into the model's tensor."""
        dtype = self._predictor.manifest.model.input.dtype
        return self._preprocessing.prepare(data).astype(dtype, copy=False)

    def predict(self, batch: Any, *, eps: float | None = None) -> Verdicts:
        """Classify and flag `batch`: the tensor that the model itself takes, [N, ...].

        With `eps`, the flag and the risk are for that eps in place of the calibrated one.
        """
        batch = self._predictor.manifest.model.input.coerce(batch)
        self._predictor.check(batch)
        return self._predictor.predict(batch, None if eps is None else float(eps))
