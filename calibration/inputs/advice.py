"""Moved to `calibration.inputs.preflight`."""

from calibration.inputs.preflight import loose_search

__all__ = ["loose_search"]
