"""The format of a flagged row's record, and of the folder that --review-inputs fills.

    DIR/MODEL/CALIBRATION_ID/review.json   the header
    DIR/MODEL/CALIBRATION_ID/NAME.json     a record, which is written last
    DIR/MODEL/CALIBRATION_ID/NAME.jpg      its input: .jpg, .png, .webp or .npy. A table's has none.

NAME is the time and a random number, so that nothing a client sends chooses a path.
"""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Self, TypeAlias

import msgspec
import numpy as np

from guard.bundle.decision import DecisionRule
from guard.bundle.manifest import Manifest
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import TensorSpec

Decision: TypeAlias = int | list[int]
Cell: TypeAlias = int | float | str | None

FORMAT = "margin-guard-review"
FORMAT_VERSION = 1
HEADER = "review.json"
RECORD, TENSOR = ".json", ".npy"
NAME = re.compile(r"\d{8}T\d{9}Z-[0-9a-f]{12}")


@dataclass(frozen=True)
class ReviewHeader:
    """What the inputs of one calibration are, and what their verdicts mean."""

    model: str
    calibration_id: str
    eps: float
    input: TensorSpec
    preprocessing: Preprocessing
    decision: DecisionRule
    class_names: tuple[str, ...] | None
    format: str = FORMAT
    format_version: int = FORMAT_VERSION

    @classmethod
    def of(cls, model: str, calibration_id: str, manifest: Manifest) -> Self:
        spec, names = manifest.model, manifest.class_names or manifest.label_names
        names = names if len(names or ()) == spec.decisions else None
        preprocessing = manifest.preprocessing
        return cls(
            model, calibration_id, manifest.eps, spec.input, preprocessing, spec.decision, names
        )

    def name(self, decision: Decision) -> str | Decision:
        """A decision in words, unless its classes have no names, as another model's have not."""
        names = self.class_names
        is_named = names is not None and np.max(decision) < len(names)
        return self.decision.name(decision, names) if is_named else decision


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """One flagged row: a line of the review log, or a file beside its input."""

    time: str
    model: str
    calibration_id: str
    id: str
    row: int
    prediction: Decision
    brittle: bool
    margin: float
    risk: float
    logit_margin: float
    uncovered: bool
    reason: str | None
    # Decisions by name where the bundle has names, and otherwise as `prediction` is.
    class_name: str | Decision | None = msgspec.field(name="class")
    rival: str | Decision | None  # The other decision with the least gap in the logits.
    trace_id: str | None
    # The columns that flip a table's row. It is empty where no example was found.
    reasons: list[str] | None = None
    suffix: str | None = None  # Of the file that holds its input.
    cells: list[Cell] | None = None  # A table's row as it was sent, in the model's order.

    def line(self) -> bytes:
        """ASCII, so that no id can end a line, or pass for anything but text."""
        return json.dumps(msgspec.to_builtins(self)).encode() + b"\n"


def new_name(record: Record) -> str:
    stamp = re.sub(r"[-:.]", "", record.time.partition("+")[0])
    return f"{stamp}Z-{secrets.token_hex(6)}"
