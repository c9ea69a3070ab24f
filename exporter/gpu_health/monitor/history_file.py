"""Reads and writes the history file for the daemon, on other threads so that the main loop is never blocked.

A problem with the file is reported, and the daemon keeps running.
"""

from __future__ import annotations

import asyncio
import json
import logging
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from pydantic import TypeAdapter

from gpu_health.common.tasks import Tasks
from gpu_health.common.text import printable
from gpu_health.common.threads import in_background
from gpu_health.config.settings import Settings
from gpu_health.history import anonymous, database, reader, rows, writer
from gpu_health.history.entries import Batch, BootProgress, Gap
from gpu_health.history.query import Query
from gpu_health.model.facts import SourceStatus
from gpu_health.model.snapshot import Event
from gpu_health.monitor import state_format
from gpu_health.monitor.cards import Cards, in_this_boot
from gpu_health.monitor.changes import MAX_XIDS
from gpu_health.monitor.recording import MAX_CHANGES, HistoryRecorder
from gpu_health.monitor.state_format import Saved
from gpu_health.state.folder import StateFolder

_RETRY_AFTER = 2.0  # seconds until a failed write is tried again
_OVERDUE_AFTER = 10.0  # seconds until an unfinished write is reported as a failure
_WAIT_FOR_A_QUERY = 0.7  # seconds for which a query waits for a write
_PROGRESS = TypeAdapter(BootProgress)

log = logging.getLogger(__name__)


class _Stored(NamedTuple):
    """What the daemon reads from the history file when it starts."""

    progress: dict[str, BootProgress]
    changes: list[Event]
    cards: Saved | None
    earlier_xids: list[Event]


class HistoryFile:
    """Writes the recorder's pending entries to the history file, and answers queries from the file."""

    def __init__(
        self,
        folder: StateFolder,
        settings: Settings,
        recording: HistoryRecorder,
        cards: Cards,
        last_state: Saved | None,
        on_change: Callable[[], None],
    ) -> None:
        """`last_state` is the state file at start-up. If that file is lost, the cards are read from the history."""
        self._folder, self._path = folder, folder.path / database.FILE_NAME
        self._limits = writer.HistoryLimits(settings.history_max_age, settings.history_max_size)
        self._names, self._recording = settings.owners_names, recording
        self._hides_owners = settings.owners_hide
        self._cards, self._last_state, self._on_change = cards, last_state, on_change
        self.status = SourceStatus(True)
        self.errors = 0
        self.earlier_xids: tuple[Event, ...] = ()
        self._damage = ""  # a description of the damage that this process has found, if any
        self._found_by_reader = ""  # damage that a query has found, and that the next write must handle
        self._is_open = self._has_written = False
        # A damaged file was set aside, and no write to the new file has succeeded yet.
        self._is_new = False
        self._tasks: Tasks | None = None
        self._writing: asyncio.Task[None] | None = None
        self._began = self._written_at = time.monotonic()
        self._written_cards: object = None

    def start(self, tasks: Tasks) -> None:
        """Allows writing. Only the daemon calls this, so commands never write the history."""
        self._tasks = tasks

    async def save(self, timeout: float) -> None:
        """Starts a write if one is needed, and waits for the disk for at most `timeout` seconds."""
        age = time.monotonic() - self._began
        if self._writing and age > _OVERDUE_AFTER:
            self._fail("a write has started but has not finished")
        elif self._writing:
            await asyncio.wait([self._writing], timeout=max(0, timeout - age))
        elif self._needs_write() if self.status.up else age >= _RETRY_AFTER:
            await self._write_within(timeout)

    async def close(self, timeout: float) -> None:
        """Writes what is still pending, and waits for at most `timeout` seconds."""
        if self._writing:
            await asyncio.wait([self._writing], timeout=timeout / 2)
        if not self._writing:
            await self._write_within(timeout / 2)

    async def _write_within(self, timeout: float) -> None:
        if not (tasks := self._tasks):
            return

        def ended(writing: asyncio.Task[None]) -> None:
            self._writing = None
            if not writing.cancelled() and (error := writing.exception()):
                tasks.fail(error)
            elif self.status.up and self._needs_write():
                self._on_change()

        # This task is not added to the monitor's tasks, because those are cancelled before the last write.
        self._began, self._writing = time.monotonic(), asyncio.create_task(self._try_to_write())
        self._writing.add_done_callback(ended)
        await asyncio.wait([self._writing], timeout=timeout)

    async def catch_up(self) -> bool:
        """Writes what is pending, and says whether the file then has everything that was known before the call."""
        asked_at = time.monotonic()

        def is_behind() -> bool:
            return self._written_at < asked_at and bool(self._writing or self._recording.pending)

        if self.status.up and self._writing:
            await asyncio.wait([self._writing], timeout=_WAIT_FOR_A_QUERY)
        if self.status.up and is_behind():
            await self.save(_WAIT_FOR_A_QUERY)
        return self.status.up and not is_behind()

    async def answer(self, query: Query, now_gap: Gap | None) -> bytes:
        """Returns the history document for the query, as JSON. Raises OSError if the file can't be read."""

        def read() -> bytes:
            with database.reading(self._path) as db:
                if self._hides_owners:
                    document = anonymous.read(db, query, now_gap, time.time())
                else:
                    document = reader.read(db, query, self._names, now_gap, time.time())
            return json.dumps(document).encode() + b"\n"

        try:
            return await in_background(read)
        except database.Damaged as error:
            if not isinstance(error, database.BadRow):
                self._found_by_reader = str(error)
                self._on_change()
            raise OSError(f"the file is damaged ({error})") from None

    def _needs_write(self) -> bool:
        has_new_data = self._recording.pending or self._cards.saved() != self._written_cards
        return bool(has_new_data or self._found_by_reader) or not os.path.exists(self._path)

    async def _try_to_write(self) -> None:
        try:
            if not self._folder.claimed:
                raise OSError(self._folder.problem)
            try:
                if damage := self._found_by_reader:
                    self._found_by_reader = ""
                    raise database.Damaged(damage)
                await self._write()
            except database.Damaged as error:
                # If even the new file is damaged, the disk is at fault. That file is not set aside too, or damaged
                # files would fill the folder.
                if self._is_new:
                    raise
                await self._set_aside(error)
                await self._write()
        except (OSError, database.Damaged) as error:
            self._fail(getattr(error, "strerror", None) or str(error))
        else:
            self._set_status(SourceStatus(True, self._damage))

    async def _write(self) -> None:
        recording = self._recording
        if not self._is_open:
            self._resume(await in_background(self._load))
        elif self._has_written and not await in_background(self._exists):
            recording.start_over()
            self._has_written, self._written_cards = False, None
        taken, now = recording.pending.take(), time.monotonic()
        cards = Saved(1, recording.boot_id, now, cards=self._cards.saved(), unix_offset=time.time() - now, saved_at=now)
        copy = state_format.encode(cards).decode() if cards.cards != self._written_cards else ""
        named, watches, stays = list(taken.named.values()), list(taken.watches.values()), list(taken.stays.values())
        progress = recording.progress()
        batch = Batch(recording.boot_id, taken.entries(), named, watches, progress, copy, stays, self._is_new)

        def write() -> None:
            with database.writing(self._path) as db:
                writer.write(db, batch, now - self._written_at, self._limits)

        try:
            await in_background(write)
        except (OSError, database.Damaged):
            recording.pending.put_back(taken)
            raise
        self._written_at, self._written_cards, self._is_new = now, cards.cards, False
        self._has_written = True

    def _exists(self) -> bool:
        """Says whether the file exists and has content. Someone may have removed, emptied or renamed it."""
        try:
            return self._path.stat().st_size > 0
        except FileNotFoundError:
            return False

    def _resume(self, stored: _Stored) -> None:
        """Hands what the history file holds to the recorder, and to the cards if the state file had none."""
        last, boot_id = self._last_state, self._recording.boot_id
        earlier = last if last and last.boot_id != boot_id else None
        self._recording.resume(stored.progress, stored.changes, earlier, time.time())
        if stored.cards and not (last and last.cards):
            self._cards.recover(in_this_boot(stored.cards, boot_id, time.monotonic(), time.time()))
        self._is_open, self.earlier_xids = True, tuple(stored.earlier_xids)
        self._on_change()

    def _load(self) -> _Stored:
        """Reads what the daemon needs at start-up.

        The file is opened for writing, so that SQLite can undo a write that a killed daemon left unfinished.
        """
        with database.writing(self._path) as db, database.checked_rows():
            boots = db.execute("SELECT boot_id, progress FROM boots WHERE progress != '{}'")
            progress = {boot_id: _PROGRESS.validate_json(text) for boot_id, text in boots}
            cards = database.meta(db, "cards")
            changes = rows.last_changes(db, MAX_CHANGES + 1, self._names)
            xids = rows.xids_of_other_boots(db, self._recording.boot_id, MAX_XIDS)
            return _Stored(progress, changes, state_format.decode(str(cards).encode()) if cards else None, xids)

    async def _set_aside(self, error: database.Damaged) -> None:
        aside = await in_background(lambda: database.set_aside(self._path))
        self.errors += 1
        self._is_new = True
        self._damage = f"the history file was damaged ({printable(error)}), and was renamed to {aside}"
        self._written_cards = None
        log.warning("the history file is damaged; it was set aside under another name, and a new file is started",
                    extra={"path": aside, "error": printable(error)})  # fmt: skip

    def _fail(self, problem: str) -> None:
        # If this daemon could not lock the state folder, `StateFile` has already counted that error.
        self.errors += self.status.up and self._folder.claimed
        self._set_status(SourceStatus(False, f"the history can't be written: {printable(problem)}"))

    def _set_status(self, status: SourceStatus) -> None:
        if status != self.status:
            self.status = status
            self._on_change()
