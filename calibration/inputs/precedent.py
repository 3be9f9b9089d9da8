"""The names under which `calibration.report` imports from `base_config`."""

from calibration.inputs.base_config import BaseConfig as Precedent
from calibration.inputs.base_config import Identity

__all__ = ["Identity", "Precedent"]
