"""Follows /dev/kmsg, or a plain file of its records."""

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
from gpu_health.sources.kernel_lines import KernelLines, is_the_drivers

LONGEST_RECORD = 8192  # the kernel's own limit is lower
_RECORD = re.compile(rb"(\d{1,4}),(\d{1,19}),(-?\d{1,19}),[^;]*;")
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")
_CHUNK = 16384
_TURN = 0.0004  # a scrape takes several turns of the main loop, and in a storm waits this long for each
_REOPEN_INTERVAL = 0.8
_WAIT_FOR_STACK = 0.5  # the kernel prints a stall's stack right after its first line
_LONGEST_KEPT = 1024
_SAME_MOMENT = 0.01
_WHAT = operator.attrgetter("kind", "address", "code", "fatal", "recovery_action", "pid")
# Their lines start or end with a process's name, where nothing marks it, or are only a frame of the stack.
_NOT_KEPT = ("soft_lockup", "hung_task", "nccl_segfault")


def parse_record(line: bytes) -> tuple[int, int, float, str] | None:
    """Facility, sequence number, seconds since boot, and text."""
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
    return "" if record.kind in _NOT_KEPT else printable(text.strip().replace("\n", " "), _LONGEST_KEPT)


def _is_repeat(record: KernelRecord, first: KernelRecord) -> bool:
    return record.kind == "xid" and 0 <= record.at - first.at < _SAME_MOMENT and _WHAT(record) == _WHAT(first)


def driver_lines(path: Path, deadline: float) -> Iterator[tuple[float, str]]:
    """All that the NVIDIA driver has in the log now, with the seconds since boot. Raises OSError."""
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
                if not facility and is_the_drivers(text):
                    yield written_at, printable(text.strip().replace("\n", " "), _LONGEST_KEPT)
    finally:
        os.close(descriptor)


class KernelLog:
    """Passes on each of NVIDIA's records after `position`."""

    def __init__(
        self,
        path: Path,
        position: int,
        stamp: float | None,
        on_record: Callable[[KernelRecord, KernelLine], None],
        on_change: Callable[[], None],
    ) -> None:
        self.position = position  # the sequence number of the last record read
        self.stamp = stamp  # the latest time on any record read; None if only the position is known
        self.lost = 0
        self.status: SourceStatus | None = None  # None until the backlog has been read
        self._path, self._on_record, self._on_change = path, on_record, on_change
        self._parser = KernelLines()
        self._following = False
        self._held: tuple[KernelRecord, KernelLine] | None = None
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
                hint = "; it needs CAP_SYSLOG" if isinstance(error, PermissionError) else ""
                self._set_status(SourceStatus(False, f"{self._path}: {error.strerror}{hint}"))
                await asyncio.sleep(_REOPEN_INTERVAL)

    def _set_status(self, status: SourceStatus) -> None:
        if status != self.status:
            self.status = status
            self._on_change()

    async def _follow(self, descriptor: int, watch: FileWatch | None) -> None:
        """`watch` is for a plain file. Returns when that has been replaced or cut short."""
        lines = Lines(LONGEST_RECORD)
        live = waited = False
        while True:
            try:
                data = os.read(descriptor, _CHUNK)
            except BrokenPipeError:  # records were overwritten; the next one's number says how many
                continue
            except BlockingIOError:
                data = None
            if data:
                turn_ends = time.monotonic() + _TURN
                for line in lines.feed(data):
                    self._take(line, live, plain=bool(watch))
                    if time.monotonic() > turn_ends:
                        self._pass_on()
                        await asyncio.sleep(0)
                        turn_ends = time.monotonic() + _TURN
                self._pass_on()
                await asyncio.sleep(0)
                continue
            if data is not None and not watch:
                raise OSError(0, "it ended, so it is not the kernel's log")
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

    def _take(self, line: bytes, live: bool, plain: bool) -> None:
        if not (parsed := parse_record(line)):
            return
        facility, sequence, written_at, text = parsed
        # An old number with a new time means that the log has started again, as a replaced file's does.
        if sequence <= self.position and (self.stamp is None or written_at <= self.stamp):
            return
        if self._following:
            self.lost += max(0, sequence - self.position - 1)
        self.stamp = max(self.stamp or 0, written_at)
        self._following, self.position = True, sequence
        if facility:  # only the kernel can write facility 0
            return
        # The kernel's stamps drift from our clock by seconds a day, so a record heard live is dated by us.
        now = time.monotonic()
        if not (record := self._parser.parse(text, now if live and not plain else min(written_at, now))):
            return
        if self._held and _is_repeat(record, self._held[0]):
            self._repeats += 1
        else:
            self._pass_on()
            self._held = record, KernelLine(_kept_text(record, text), sequence, live)

    def _pass_on(self) -> None:
        """Before anything else runs, or a saved position would be ahead of the counts."""
        if self._held:
            (record, line), times = self._held, self._repeats + 1
            self._held, self._repeats = None, 0
            self._on_record(record, line._replace(times=times))
