"""The name under which the scorers and the report import a calibration's settings."""

from calibration.config import CalibrateSettings as Settings

__all__ = ["Settings"]
