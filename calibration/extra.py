"""The modules that the `calibrate` extra installs."""

from contextlib import AbstractContextManager

from guard.errors import needs_extra

_MODULES = (
    "PIL",
    "jinja2",
    "matplotlib",
    "onnx",
    "onnxscript",
    "scipy",
    "sklearn",
    "torch",
    "tqdm",
)


def needs_calibrate_extra() -> AbstractContextManager[None]:
    return needs_extra("calibrate", *_MODULES)
