"""Flag brittle predictions at serving time. This package never imports torch."""

import importlib
from typing import TYPE_CHECKING, Any

from guard.errors import GuardError
from guard.version import __version__

if TYPE_CHECKING:
    from guard.client import Client
    from guard.detection.verdicts import Verdicts
    from guard.predictor import Guard
    from guard.tls import Tls

__all__ = ["Client", "Guard", "GuardError", "Tls", "Verdicts", "__version__"]

# Imported on first use, so that the command can set up its signals before numpy and gRPC load.
_MODULES = {
    "Client": "client",
    "Guard": "predictor",
    "Tls": "tls",
    "Verdicts": "detection.verdicts",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
