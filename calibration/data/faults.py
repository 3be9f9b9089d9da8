"""These names are defined in `calibration.data.stream`."""

from calibration.data.stream import FaultCounts

__all__ = ["FaultCounts"]
