"""All that a row's result depends on, beside the row. A result is reused only under its key."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np
from google.protobuf.message import Message

from calibration.graph.model import ImportedModel
from calibration.running.code_version import code_version
from calibration.running.tasks import Task

DIGEST_BYTES = 16


@dataclass(frozen=True)
class Provenance:
    """A worker is given a model, a task and rows, and nothing else.

    So a setting that can change a result has to be in one of the first two. The key is made from
    all their fields, whichever those are, and from the code that does the work.
    """

    imported: ImportedModel

    def key(self, task: Task) -> bytes:
        return _fingerprint([code_version(), self._model_key, type(task).__name__, task])

    @cached_property
    def _model_key(self) -> bytes:
        # The sample is rows to check the classifier on, and changes as data is added.
        return _fingerprint(replace(self.imported, sample=self.imported.sample[:0]))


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
