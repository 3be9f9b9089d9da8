"""The names and the header in a capture, which its writers and its reader share."""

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
    """What a day's rows are. They are stored as clients sent them, with texts as their codes."""

    model: str
    input: TensorSpec
    preprocessing: Preprocessing
    sidecar: bool
    created: float = 0  # In seconds since 1970.
    format: str = FORMAT

    def encode(self) -> bytes:
        return msgspec.json.encode(msgspec.to_builtins(self) | {"format_version": FORMAT_VERSION})

    def folder_name(self, day: date) -> str:
        """A reload that changes the rows' form starts a new folder."""
        return f"{day}-{_digest(replace(self, created=0).encode())}"


@dataclass(frozen=True)
class Listing:
    """One day's folder. A row that a kill left unfinished keeps its place, and so is bounded."""

    rows: dict[int, str]  # The files' suffixes, by their keys.
    cuts: list[int]

    @property
    def cut(self) -> int:
        return min(self.cuts, default=KEYS)

    @property
    def finished(self) -> list[int]:
        """The keys of the rows that can be read."""
        return [key for key, kind in self.rows.items() if kind == ROW]


def model_folder(root: Path, model: str) -> Path:
    """A model's name may hold anything that is printable."""
    name = re.sub(r"^\.", "%2E", quote(model, safe=""))
    if len(name) > _MAX_FOLDER_NAME:
        name = f"{name[:_MAX_FOLDER_NAME]}-{_digest(name.encode())}"
    return root / name


def day_folders(folder: Path) -> list[Path]:
    """One model's folders of days, from the oldest day on."""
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
