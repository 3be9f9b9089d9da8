"""These names are defined in `calibration.stats.paired`."""

from calibration.stats.paired import balanced_accuracy, clearly_fairer, clearly_more_accurate

__all__ = ["balanced_accuracy", "clearly_fairer", "clearly_more_accurate"]
