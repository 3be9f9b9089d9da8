"""Flag brittle predictions at serving time. Nothing here imports torch."""

from guard.client import Client
from guard.detection.verdicts import Verdicts
from guard.errors import GuardError
from guard.predictor import Guard
from guard.tls import Tls
from guard.version import __version__

__all__ = ["Client", "Guard", "GuardError", "Tls", "Verdicts", "__version__"]
