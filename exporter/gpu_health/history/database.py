"""Defines the format of the history file, and opens the file. Every later release must be able to open it."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import sqlite3
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

FILE_NAME = "history.db"
VERSION = 1
_APPLICATION_ID = 0x47505548  # "GPUH"
_WAIT_FOR_LOCK = 5.0
# The cache is small because the daemon's memory is limited, and the kernel caches the file anyway.
_CACHE_KIB = 256

# `age_clock` is the total number of seconds that daemons had run when the row was written. It measures the age of rows
# because, unlike the wall clock, it never jumps.
_SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE meta (name TEXT PRIMARY KEY, value NOT NULL);
CREATE TABLE boots (id INTEGER PRIMARY KEY, boot_id TEXT NOT NULL UNIQUE, progress TEXT NOT NULL DEFAULT '{{}}');
CREATE TABLE watches (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, boot INTEGER NOT NULL, age_clock REAL NOT NULL,
    began REAL NOT NULL, until REAL NOT NULL, ended_by TEXT);
CREATE TABLE events (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, boot INTEGER NOT NULL, age_clock REAL NOT NULL,
    kind TEXT NOT NULL, finding INTEGER NOT NULL, time REAL NOT NULL, last_time REAL NOT NULL, count INTEGER NOT NULL,
    pci_bus_id TEXT NOT NULL, uuid TEXT NOT NULL, serial TEXT NOT NULL, gpu INTEGER, minor INTEGER,
    is_guess INTEGER NOT NULL, reason TEXT NOT NULL, xid INTEGER, severity TEXT NOT NULL, pid INTEGER,
    summary TEXT NOT NULL, has_names INTEGER NOT NULL, detail TEXT NOT NULL, line TEXT NOT NULL,
    counters TEXT NOT NULL);
CREATE INDEX findings ON events (finding);
CREATE INDEX guesses ON events (boot, pci_bus_id) WHERE is_guess;
CREATE TABLE owners (
    event INTEGER NOT NULL REFERENCES events ON DELETE CASCADE, place INTEGER NOT NULL,
    slurm_job TEXT NOT NULL, pod_uid TEXT NOT NULL, pod_namespace TEXT NOT NULL, pod_name TEXT NOT NULL,
    PRIMARY KEY (event, place)) WITHOUT ROWID;
COMMIT;
"""
# Files from the first releases lack this table, and two columns of `watches`. The format's version is the same, because
# a program that does not know them can still use the file. The columns that end in `_at` are on the boot's monotonic
# clock. `first_age` is the `age_clock` at which the row was first written.
_STAYS = """TABLE stays (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, boot INTEGER NOT NULL, age_clock REAL NOT NULL,
    first_age REAL NOT NULL, began REAL NOT NULL, until REAL, began_at REAL NOT NULL, until_at REAL,
    slurm_job TEXT NOT NULL, sluid TEXT NOT NULL, pod_uid TEXT NOT NULL, pod_namespace TEXT NOT NULL,
    pod_name TEXT NOT NULL)"""
_ADD_STAYS = (f"CREATE {_STAYS}", *(f"ALTER TABLE watches ADD COLUMN {name} REAL" for name in ("began_at", "until_at")))


class Damaged(Exception):
    """The file is not a usable history. A problem that may go away, such as a full disk, raises OSError instead."""


class BadRow(Damaged):
    """A row holds an invalid value. SQLite finds no damage in the file, so the other rows may still be usable."""


@contextlib.contextmanager
def checked_rows() -> Iterator[None]:
    """Turns the errors that an invalid value causes inside the block into `BadRow`."""
    try:
        yield
    except (ValueError, TypeError, LookupError) as error:
        raise BadRow(str(error)) from None


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Turns SQLite's errors inside the block into `Damaged` or OSError."""
    try:
        yield
    except sqlite3.OperationalError as error:
        if str(error).startswith(("no such", "unsupported file format", "Could not decode", "table ")):
            raise Damaged(str(error)) from None
        raise OSError(str(error)) from None
    except sqlite3.ProgrammingError:
        raise
    except sqlite3.DatabaseError as error:
        raise Damaged(str(error)) from None


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    if not stat.S_ISREG(path.lstat().st_mode):
        raise Damaged("the path is not a plain file")
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", _WAIT_FOR_LOCK, uri=True)
    connection.row_factory, connection.isolation_level = sqlite3.Row, None
    return connection


def _is_set_up(connection: sqlite3.Connection) -> bool:
    """Configures the connection, and returns whether the file has tables. Raises `Damaged` for a foreign format."""
    connection.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
    connection.execute("PRAGMA temp_store = MEMORY")  # a sandbox may have no folder for temporary files
    if not connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
        return False
    if pragma(connection, "application_id") != _APPLICATION_ID:
        raise Damaged("the file is another program's database")
    if (version := pragma(connection, "user_version")) != VERSION:
        raise Damaged(f"the file's format version is {version}, not {VERSION}")
    return True


def _has_stays(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'stays'").fetchone())


def pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])


@contextlib.contextmanager
def writing(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens the file for one write transaction, and creates the file if needed.

    The file is opened again for each transaction, so a user may move or remove it at any time.
    """
    # The file is created here, because SQLite would make it readable by everyone.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    if (owner := path.lstat().st_uid) != os.geteuid() and not os.access(path, os.W_OK, effective_ids=True):
        # This happens when a container restarts as another user. The problem will not go away, so the file counts as
        # damaged, and the daemon starts a new file.
        raise Damaged(f"the file belongs to user {owner}, and the daemon has no permission to write it")
    with _plain_errors(), contextlib.closing(_connect(path, "rw")) as connection:
        if not _is_set_up(connection):
            connection.executescript(_SCHEMA)
        if path.stat().st_mode & 0o077:  # others can read the file, for example after a restore from a backup
            path.chmod(0o600)
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("BEGIN IMMEDIATE")
        for statement in () if _has_stays(connection) else _ADD_STAYS:
            connection.execute(statement)
        yield connection
        connection.execute("COMMIT")
        if pragma(connection, "freelist_count"):
            with contextlib.suppress(sqlite3.OperationalError):
                connection.executescript("PRAGMA incremental_vacuum")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens the file for reading, and writes nothing to its folder. A missing file reads as an empty history."""
    with _plain_errors(), checked_rows(), contextlib.ExitStack() as stack:
        try:
            if not os.access(path, os.R_OK):
                path.open("rb").close()  # raises an error with the cause, which SQLite's error lacks
            connection = stack.enter_context(contextlib.closing(_connect(path, "ro")))
            connection.execute("BEGIN")
            is_set_up = _is_set_up(connection)
        except (FileNotFoundError, NotADirectoryError):
            is_set_up = False
        except sqlite3.OperationalError:
            if not _journal(path).exists():
                raise
            # The daemon was killed during a write. Undoing that write needs write access, so it is done on a copy.
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            for file in (path, _journal(path)):
                shutil.copy(file, folder, follow_symlinks=False)
            connection = stack.enter_context(contextlib.closing(_connect(Path(folder, path.name), "rw")))
            is_set_up = _is_set_up(connection)
        if not is_set_up:
            connection = stack.enter_context(contextlib.closing(sqlite3.connect(":memory:")))
            connection.row_factory = sqlite3.Row
            connection.executescript(_SCHEMA)
        if not _has_stays(connection):
            connection.execute(f"CREATE TEMP {_STAYS}")
        yield connection


def set_aside(path: Path) -> Path:
    """Renames a damaged file and its journal to an unused name, and returns the file's new path."""
    names = (path.with_name(f"{path.stem}.damaged{f'-{count}' if count else ''}") for count in itertools.count())
    aside = next(name for name in names if not os.path.lexists(name))
    with contextlib.suppress(FileNotFoundError):
        _journal(path).rename(_journal(aside))
    return path.rename(aside)


def _journal(path: Path) -> Path:
    return path.with_name(f"{path.name}-journal")


def number(connection: sqlite3.Connection, name: str) -> float:
    """Returns a number from the table `meta`, or 0 if the table has no such number."""
    value = meta(connection, name)
    return float(value) if isinstance(value, int | float) else 0


def meta(connection: sqlite3.Connection, name: str) -> float | str | None:
    row = connection.execute("SELECT value FROM meta WHERE name = ?", [name]).fetchone()
    return row[0] if row else None
