"""These names are defined in `calibration.report.threats`."""

from calibration.report.threats import on_columns, on_relations

__all__ = ["on_columns", "on_relations"]
