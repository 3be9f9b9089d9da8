"""Re-exports from `calibration.running.on_ray`."""

from calibration.running.on_ray import connected, import_ray, offline

__all__ = ["connected", "import_ray", "offline"]
