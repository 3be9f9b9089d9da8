"""Finished rows, kept on disk as they come, so that a killed run loses only the chunks in hand.

The journal is `OUT.resume`, an SQLite file at `user_version` 1. Its table `results` has the key of
a `task`, the digest of a `row`, and that row's `figures` and any `example` as little-endian
float32. A task's key covers the code, so another release opens the file and measures again. A run
locks the file, so a second one with the same output is refused.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from guard.errors import GuardError, one_line
from guard.tensors import Array

_APPLICATION_ID = int.from_bytes(b"mgrd")
_SCHEMA = f"""
BEGIN EXCLUSIVE;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = 1;
CREATE TABLE IF NOT EXISTS results (
    task BLOB, row BLOB, figures BLOB, example BLOB, PRIMARY KEY (task, row)
);
COMMIT;
"""
_COLUMNS = {
    "figures": "SELECT figures FROM results WHERE task = ? AND row = ?",
    "example": "SELECT example FROM results WHERE task = ? AND row = ?",
}


class Journal:
    """Float32 results, under the digests of a task and of a row."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.spent = False  # Its results are stored elsewhere, so even a failure need not keep it.
        self.resumed = not self.is_empty()

    def is_empty(self) -> bool:
        return self._database.execute("SELECT 1 FROM results LIMIT 1").fetchone() is None

    def rows(self, task: bytes) -> set[bytes]:
        """The digests of the rows that have a result for the task."""
        found = self._database.execute("SELECT row FROM results WHERE task = ?", (task,))
        return {row for (row,) in found}

    def add(
        self, task: bytes, rows: Sequence[bytes], figures: Array, examples: Array | None = None
    ) -> None:
        """Store the rows' results in one transaction, so that a crash leaves all or none."""
        records = (
            (task, row, _pack(figures[i]), None if examples is None else _pack(examples[i]))
            for i, row in enumerate(rows)
        )
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?)", records)

    def read(self, task: bytes, rows: Sequence[bytes], column: str = "figures") -> Array:
        """The stored `figures` or `example` of each of the rows, as [rows, values]."""
        found = (self._database.execute(_COLUMNS[column], (task, row)) for row in rows)
        content = bytearray().join(cursor.fetchone()[0] for cursor in found)
        return np.frombuffer(content, "<f4").reshape(len(rows), -1)


@contextmanager
def open_journal(out: Path | None) -> Iterator[Journal]:
    """The journal beside `out`, or a temporary one. It is deleted if the block ends well."""
    path = None if out is None else out.resolve().with_name(f"{out.resolve().name}.resume")
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path or "", timeout=0)) as database:
            _claim(database)
            journal = Journal(database)
            try:
                yield journal
                journal.spent = True
            finally:
                if path is not None and (journal.spent or journal.is_empty()):
                    database.close()
                    path.unlink(missing_ok=True)
    except sqlite3.Error as error:
        raise GuardError(_explain(error, path)) from error


def _claim(database: sqlite3.Connection) -> None:
    """Lock the database and make its table. Raises if it belongs to another program."""
    database.execute("PRAGMA locking_mode = EXCLUSIVE")  # Held until it closes, or we die.
    (owner,) = database.execute("PRAGMA application_id").fetchone()
    if owner != _APPLICATION_ID and database.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise sqlite3.DatabaseError("it belongs to another program")
    database.executescript(_SCHEMA)


def _explain(error: sqlite3.Error, path: Path | None) -> str:
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
        return f"another run is using {path}; wait for it to end, or give another -o"
    remedy = (
        "free some space, then run the same command to resume"
        if isinstance(error, sqlite3.OperationalError)
        else "move it away to start over"
    )
    return f"cannot keep progress in {path or 'a temporary file'} ({one_line(error)}); {remedy}"


def _pack(values: Array) -> bytes:
    return values.astype("<f4").tobytes()
