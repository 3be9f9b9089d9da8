"""Re-exports of `calibration.graph.original`."""

from calibration.graph.original import ROUNDING, Library

__all__ = ["ROUNDING", "Library"]
