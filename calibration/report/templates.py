"""The Jinja environment and the helpers of every HTML page. All but the charts is escaped."""

import base64
import io
from datetime import datetime
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from calibration.report import segments
from calibration.report.gates import gate_text
from guard.atomic import check_writable
from guard.bundle.resize_crop import in_pillow
from guard.errors import GuardError
from guard.tensors import Array

_LARGEST_SIDE = 224
_LARGEST_LOSSLESS_SIDE = 64
_JPEG_QUALITY = 85


def _date(timestamp: str) -> str:
    return f"{datetime.fromisoformat(timestamp):%Y-%m-%d %H:%M} UTC"


TEMPLATES = Environment(
    loader=PackageLoader(__package__, ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(
    percent="{:.1%}".format, count="{:,}".format, date=_date, gate_text=gate_text
)
TEMPLATES.globals.update(by_segment=segments)


def check_page_path(path: Path) -> None:
    """Refuse, before the long work, a place where no page can be written."""
    if path.suffix.lower() != ".html" or path.is_dir():
        raise GuardError(f"cannot write {path}; give a file name that ends in .html")
    check_writable(path)


def image_url(pixels: Array, exact: bool = True) -> str:
    """A thumbnail as a data URL, of bytes or of floats from 0 to 1: [height, width, 1 or 3].

    Unless it must be `exact`, a photo becomes a JPEG, which is a tenth of the size.
    """
    if pixels.dtype != np.uint8:
        pixels = np.rint(255 * np.nan_to_num(pixels).clip(0, 1)).astype(np.uint8)
    image, file = in_pillow(pixels), io.BytesIO()
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    kind = "png" if exact or max(image.size) <= _LARGEST_LOSSLESS_SIDE else "jpeg"
    image.save(file, kind, quality=_JPEG_QUALITY)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
