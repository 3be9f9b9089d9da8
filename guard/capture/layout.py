"""The format of a capture: the folder that `guard serve --capture` fills, and any command reads.

A capture has a folder for each model, and in it one for each UTC day and form of input, such as
`resnet/2030-01-31-d953a0c4`. The last eight digits are a digest of the header. A day's folder
holds:

    capture.json  `Header` as JSON, with `format_version`
    KEY.npy       one row, as the client sent it, with texts as their codes
    KEY.cut       empty; the day kept no row with this key or a higher one
    KEY.tmp       a row whose writing did not finish; it is never read

KEY is a random number below 2^53, in 14 hexadecimal digits. The sample is the rows whose keys are
below the lowest cut of all days, in the order of their keys. The rows are not encrypted, so only
the server's user may read the files.

Version 2 is written. Version 1 differs only in having no `table` in its `preprocessing`.
"""

import hashlib
import os
import re
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from urllib.parse import quote

import msgspec

from guard.bundle.preprocessing import Preprocessing
from guard.tensors import TensorSpec

FORMAT = "margin-guard-capture"
FORMAT_VERSION = 2
HEADER = "capture.json"
ROW, CUT, UNFINISHED = "npy", "cut", "tmp"  # Each file's name is a key, and one of these.
KEYS = 1 << 53  # They are below this.

_DAY = re.compile(r"\d{4}-\d\d-\d\d-[0-9a-f]{8}")
_KEYED = re.compile(rf"/([0-9a-f]{{14}})\.({ROW}|{CUT}|{UNFINISHED})(?=/)")
_MAX_FOLDER_NAME = 200


@dataclass(frozen=True)
class Header:
    """The content of `capture.json`: the model, and the form of a day's rows.

    `sidecar` says whether a sidecar served them, since an audit must use the same scorer.
    """

    model: str
    input: TensorSpec
    preprocessing: Preprocessing
    sidecar: bool
    created: float = 0  # In seconds since 1970.
    format: str = FORMAT

    def encode(self) -> bytes:
        return msgspec.json.encode(msgspec.to_builtins(self) | {"format_version": FORMAT_VERSION})

    def folder_name(self, day: date) -> str:
        """The name of a day's folder. A reload that changes the rows' form starts a new one."""
        return f"{day}-{_digest(replace(self, created=0).encode())}"


@dataclass(frozen=True)
class Listing:
    """The files in a day's folder.

    A row that a kill left unfinished still counts toward the quota, so such files cannot pile up.
    """

    rows: dict[int, str]  # The files' suffixes, by their keys.
    cuts: list[int]

    @property
    def cut(self) -> int:
        """The lowest key that the day turned away, or `KEYS` if it kept every row."""
        return min(self.cuts, default=KEYS)

    @property
    def finished(self) -> list[int]:
        """The keys of the rows that can be read."""
        return [key for key, kind in self.rows.items() if kind == ROW]


def model_folder(root: Path, model: str) -> Path:
    """A model's folder under `root`. Its name is escaped, since it may hold any character."""
    name = re.sub(r"^\.", "%2E", quote(model, safe=""))
    if len(name) > _MAX_FOLDER_NAME:
        name = f"{name[:_MAX_FOLDER_NAME]}-{_digest(name.encode())}"
    return root / name


def day_folders(folder: Path) -> list[Path]:
    """The folders of days in one model's folder, from the oldest day on."""
    return sorted(path for path in folder.iterdir() if _DAY.fullmatch(path.name) and path.is_dir())


def list_day(folder: Path) -> Listing:
    # A server does this as long as it runs, and one search of all names is the cheapest way.
    found = _KEYED.findall(f"/{'/'.join(os.listdir(folder))}/")  # noqa: PTH208
    return Listing(
        {int(key, 16): kind for key, kind in found if kind != CUT},
        [int(key, 16) for key, kind in found if kind == CUT],
    )


def file_name(key: int, kind: str) -> str:
    return f"{key:014x}.{kind}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]
