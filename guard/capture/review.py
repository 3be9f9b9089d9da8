"""The format of the review log, and of the folder that --review-inputs fills.

The review log has one `Record` a line, as JSON. It holds no input, so users join it to their own
records by `id` or `trace_id`. The folder is at version 1:

    DIR/MODEL/CALIBRATION_ID/review.json   `ReviewHeader`, as JSON
    DIR/MODEL/CALIBRATION_ID/NAME.json     a `Record`, with `suffix`, or for a table `cells`
    DIR/MODEL/CALIBRATION_ID/NAME.jpg      an image file as it was sent; or .png, or .webp
    DIR/MODEL/CALIBRATION_ID/NAME.npy      or else one row of the model's tensor

NAME is the time and a random number, so that nothing a client sends chooses a path. A record is
written after its input, and a reader skips one whose input has been taken away. The files hold
clients' data, so only the server's user may read them.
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
    """The content of `review.json`: the form of the inputs, and what their decisions mean."""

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
        """A decision's name, or the decision itself if the bundle has no name for it."""
        names = self.class_names
        is_named = names is not None and np.max(decision) < len(names)
        return self.decision.name(decision, names) if is_named else decision


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """One flagged row: a line of the review log, or a file beside its input."""

    time: str  # ISO 8601, in UTC.
    model: str
    calibration_id: str
    id: str
    row: int  # The row's place in its request.
    prediction: Decision
    brittle: bool
    margin: float
    risk: float
    logit_margin: float
    uncovered: bool
    reason: str | None  # Why the row is uncovered.
    # Decisions by name where the bundle has names, and otherwise as `prediction` is.
    class_name: str | Decision | None = msgspec.field(name="class")
    # The other decision with the least gap in the logits. An uncovered row has none.
    rival: str | Decision | None
    trace_id: str | None  # From the request's W3C `traceparent` header.
    # The columns that flip a table's row. The list is empty if the row is uncovered or no example
    # was found. The key is left out if the bundle has no reasons, or the search did not finish.
    reasons: list[str] | None = None
    suffix: str | None = None  # Of the file that holds its input.
    cells: list[Cell] | None = None  # A table's row as it was sent, in the model's order.

    def line(self) -> bytes:
        """The record as a line of JSON. It is ASCII, so that no client's id can end the line."""
        return json.dumps(msgspec.to_builtins(self)).encode() + b"\n"


def new_name(record: Record) -> str:
    """A new NAME for a record's files."""
    stamp = re.sub(r"[-:.]", "", record.time.partition("+")[0])
    return f"{stamp}Z-{secrets.token_hex(6)}"
