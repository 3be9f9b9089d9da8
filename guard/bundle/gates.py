"""The gates that a calibration failed, which every format version records in its report."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from guard.errors import printable

REPORT = "report.json"


@dataclass(frozen=True)
class _Gate:
    name: str
    passed: bool


@dataclass(frozen=True)
class _Report:
    calibration_id: str
    gates: tuple[_Gate, ...] = ()


def gate_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def failed_gates(path: Path, calibration_id: str) -> tuple[str, ...]:
    """Their flags. No verdict depends on the report, so a bundle without its own is served."""
    try:
        report = msgspec.json.decode(path.read_text("utf-8-sig"), type=_Report)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return ()
    if report.calibration_id != calibration_id:
        return ()
    return tuple(printable(gate_flag(gate.name)) for gate in report.gates if not gate.passed)
