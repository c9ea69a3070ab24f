"""Follows the kernel log in /dev/kmsg, or in a plain file that has the same format."""

from __future__ import annotations

import asyncio
import contextlib
import operator
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpu_health.common.text import printable
from gpu_health.model.facts import KernelLine, KernelRecord, SourceStatus
from gpu_health.sources.child import Lines
from gpu_health.sources.file_watch import FileWatch, readable
from gpu_health.sources.kernel_lines import KernelLines, is_driver_line

LONGEST_RECORD = 8192  # The kernel's own limit is lower.
_RECORD = re.compile(rb"(\d{1,4}),(\d{1,19}),(-?\d{1,19}),[^;]*;")
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")
_CHUNK = 16384
# After parsing for this many seconds, the reader lets other tasks run. The value is small because, during a flood of
# kernel messages, each of the several steps of a scrape is delayed by this long.
_TIME_SLICE = 0.0004
_REOPEN_INTERVAL = 0.8
_WAIT_FOR_STACK = 0.5  # The kernel prints a stall's stack right after the stall's first line.
_LONGEST_TEXT = 1024
_SAME_MOMENT = 0.01
_FIELDS_OF_A_REPEAT = operator.attrgetter("kind", "address", "code", "fatal", "recovery_action", "pid")
# The text of these records is not kept. It is only one frame of a stack, or it holds a process's name that can't be
# separated from the rest.
_KINDS_WITHOUT_TEXT = ("soft_lockup", "hung_task", "nccl_segfault")


def parse_record(line: bytes) -> tuple[int, int, float, str] | None:
    """Returns a record's facility, sequence number, seconds since boot and text, or None if the line is no record."""
    if not (header := _RECORD.match(line)):
        return None
    text = line[header.end() :]
    if b"\\" in text:
        text = _ESCAPE.sub(lambda escape: bytes.fromhex(escape[1].decode()), text)
    return (
        int(header[1]) >> 3,
        int(header[2]),
        int(header[3]) / 1e6,
        text.decode(errors="replace").rstrip("\r"),
    )


def _kept_text(record: KernelRecord, text: str) -> str:
    return "" if record.kind in _KINDS_WITHOUT_TEXT else printable(text.strip().replace("\n", " "), _LONGEST_TEXT)


def _is_repeat(record: KernelRecord, first: KernelRecord) -> bool:
    return (
        record.kind == "xid"
        and 0 <= record.at - first.at < _SAME_MOMENT
        and _FIELDS_OF_A_REPEAT(record) == _FIELDS_OF_A_REPEAT(first)
    )


def driver_lines(path: Path, deadline: float) -> Iterator[tuple[float, str]]:
    """Yields each line of the NVIDIA driver that is in the log now, with its seconds since boot. Raises OSError."""
    descriptor, lines = os.open(path, os.O_RDONLY | os.O_NONBLOCK), Lines(LONGEST_RECORD)
    try:
        while time.monotonic() < deadline:
            try:
                data = os.read(descriptor, _CHUNK)
            except BrokenPipeError:
                continue
            except BlockingIOError:
                return
            if not data:
                return
            for facility, _, written_at, text in filter(None, map(parse_record, lines.feed(data))):
                if not facility and is_driver_line(text):
                    yield written_at, printable(text.strip().replace("\n", " "), _LONGEST_TEXT)
    finally:
        os.close(descriptor)


class KernelLog:
    """Follows the kernel log, and calls `on_record` for each record about GPUs that comes after `position`."""

    def __init__(
        self,
        path: Path,
        position: int,
        stamp: float | None,
        on_record: Callable[[KernelRecord, KernelLine], None],
        on_change: Callable[[], None],
    ) -> None:
        self.position = position  # the sequence number of the last record read
        self.stamp = stamp  # the latest time of any record read, or None if only the position is known
        self.lost = 0  # the number of records that were overwritten before they were read
        self.status: SourceStatus | None = None  # None until the backlog has been read
        self._path, self._on_record, self._on_change = path, on_record, on_change
        self._parser = KernelLines()
        self._following = False
        self._pending: tuple[KernelRecord, KernelLine] | None = None
        self._repeats = 0

    async def run(self) -> None:
        while True:
            try:
                with contextlib.ExitStack() as stack:
                    descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
                    stack.callback(os.close, descriptor)
                    plain = stat.S_ISREG(os.fstat(descriptor).st_mode)
                    watch = stack.enter_context(contextlib.closing(FileWatch(descriptor))) if plain else None
                    await self._follow(descriptor, watch)
                await asyncio.sleep(0.01)
            except OSError as error:
                hint = "; reading it needs CAP_SYSLOG" if isinstance(error, PermissionError) else ""
                self._set_status(SourceStatus(False, f"{self._path}: {error.strerror}{hint}"))
                await asyncio.sleep(_REOPEN_INTERVAL)

    def _set_status(self, status: SourceStatus) -> None:
        if status != self.status:
            self.status = status
            self._on_change()

    async def _follow(self, descriptor: int, watch: FileWatch | None) -> None:
        """Reads records as they arrive.

        `watch` is given only for a plain file, and then this method returns when the file is replaced or truncated.
        """
        lines = Lines(LONGEST_RECORD)
        live = waited = False
        while True:
            try:
                data = os.read(descriptor, _CHUNK)
            except BrokenPipeError:  # Records were overwritten. The next sequence number shows how many.
                continue
            except BlockingIOError:
                data = None
            if data:
                slice_ends = time.monotonic() + _TIME_SLICE
                for line in lines.feed(data):
                    self._handle_line(line, live, plain=bool(watch))
                    if time.monotonic() > slice_ends:
                        self._flush_pending()
                        await asyncio.sleep(0)
                        slice_ends = time.monotonic() + _TIME_SLICE
                self._flush_pending()
                await asyncio.sleep(0)
                continue
            if data is not None and not watch:
                raise OSError(0, "this is not the kernel log, because reading it gave an end of file")
            if watch and self._was_replaced(descriptor):
                return
            if self._parser.stalls.awaits_stack:
                if not waited:
                    waited = True
                    await asyncio.sleep(_WAIT_FOR_STACK if live else 0)
                    continue
                if stall := self._parser.stalls.end_report():
                    self._on_record(stall, KernelLine("", self.position, live))
            if self.stamp is None:
                self.stamp = time.monotonic()
            live, waited = True, False
            self._set_status(SourceStatus(True))
            await (watch.maybe_changed() if watch else readable(descriptor))

    def _was_replaced(self, descriptor: int) -> bool:
        now = os.stat(self._path)
        return now.st_ino != os.fstat(descriptor).st_ino or now.st_size < os.lseek(descriptor, 0, os.SEEK_CUR)

    def _handle_line(self, line: bytes, live: bool, plain: bool) -> None:
        if not (parsed := parse_record(line)):
            return
        facility, sequence, written_at, text = parsed
        # Skip records that were already read. But an old sequence number with a new time means that the log has started
        # again, as when the file is replaced.
        if sequence <= self.position and (self.stamp is None or written_at <= self.stamp):
            return
        if self._following:
            self.lost += max(0, sequence - self.position - 1)
        self.stamp = max(self.stamp or 0, written_at)
        self._following, self.position = True, sequence
        if facility:  # Only the kernel can write with facility 0, so other records are not trusted.
            return
        # The kernel's timestamps drift from the monotonic clock by seconds a day. So a record that has just arrived
        # gets the current time.
        now = time.monotonic()
        if not (record := self._parser.parse(text, now if live and not plain else min(written_at, now))):
            return
        if self._pending and _is_repeat(record, self._pending[0]):
            self._repeats += 1
        else:
            self._flush_pending()
            self._pending = record, KernelLine(_kept_text(record, text), sequence, live)

    def _flush_pending(self) -> None:
        """Passes the pending record to `on_record`, with the number of times that it occurred.

        Call this before any other task runs. Otherwise a saved position could include records that were not counted
        yet.
        """
        if self._pending:
            (record, line), times = self._pending, self._repeats + 1
            self._pending, self._repeats = None, 0
            self._on_record(record, line._replace(times=times))
