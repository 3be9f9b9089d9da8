"""A calibration's gates. The manifest holds them; before format version 6, the report did."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

REPORT = "report.json"


@dataclass(frozen=True)
class Gate:
    """A limit on one figure, and whether the figure kept it."""

    name: str
    limit: float
    value: float | None  # An undefined figure fails.
    passed: bool
    why_unreliable: str | None = None  # Set where the figure fails whatever its value.


@dataclass(frozen=True)
class _Report:
    calibration_id: str
    gates: tuple[Gate, ...] = ()


def gate_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def reported_gates(folder: Path, calibration_id: str) -> tuple[Gate, ...]:
    """The gates in a bundle's report. No verdict depends on it, so it may be absent."""
    try:
        report = msgspec.json.decode((folder / REPORT).read_text("utf-8-sig"), type=_Report)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return ()
    return report.gates if report.calibration_id == calibration_id else ()
