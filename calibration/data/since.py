"""These names are defined in `calibration.data.reading`."""

from calibration.data.reading import Since

__all__ = ["Since"]
