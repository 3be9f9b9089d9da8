"""The keys under which results are reused: one for each task, and a digest for each row."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np
from google.protobuf.message import Message

from calibration.data.dataset import Dataset
from calibration.graph.model import ImportedModel
from calibration.running.code_version import code_version
from calibration.running.tasks import Task
from guard.bundle.preprocessing import Preprocessing

DIGEST_BYTES = 16


@dataclass(frozen=True)
class Provenance:
    """Makes a task's key from all that its results depend on, apart from the rows.

    A worker is given a model, a task and rows, and nothing else. So a setting that can change a
    result has to be in the model or the task. The key is made from all their fields, whichever
    those are, and from the code that does the work, so that no margin outlives a fix.
    """

    imported: ImportedModel

    def key(self, task: Task) -> bytes:
        return _fingerprint([code_version(), self._model_key, type(task).__name__, task])

    @cached_property
    def _model_key(self) -> bytes:
        # The sample is rows to check the classifier on, and changes as data is added.
        return _fingerprint(replace(self.imported, sample=self.imported.sample[:0]))


def row_digests(dataset: Dataset, preprocessing: Preprocessing) -> list[bytes]:
    """A digest of each row as the model gets it, so that its file's format plays no part."""
    # Adding 0 turns -0 into 0, and NaN has many bit patterns. Equal rows must have one digest.
    return [
        digest(np.where(np.isnan(row), np.float32("nan"), row + 0).tobytes())
        for chunk in dataset.chunks()
        for row in preprocessing.arrange(chunk)
    ]


def digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def _fingerprint(value: object) -> bytes:
    return digest(msgspec.msgpack.encode(value, enc_hook=_summarise))


def _summarise(value: object) -> object:
    if isinstance(value, Message):
        return digest(value.SerializeToString(deterministic=True))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.str, value.shape, digest(value.tobytes())
    raise NotImplementedError(f"{type(value)} cannot be part of a key")
