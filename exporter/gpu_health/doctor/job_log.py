"""Reads a user's own text or job log, and reports its known errors. The text itself is never stored or shown."""

from __future__ import annotations

import os
import re
import select
import stat
import time
from collections import deque
from collections.abc import Iterable, Iterator

from gpu_health.common.errors import BadSetting
from gpu_health.common.text import duration, printable, size
from gpu_health.doctor import log_ranking
from gpu_health.doctor.known_errors import KNOWN_ERRORS
from gpu_health.doctor.log_ranking import ReportedErrors, combined
from gpu_health.doctor.log_search import LogSearch

__all__ = ["ReportedErrors", "combined", "from_bytes", "from_file", "from_text"]

EACH_END = 16 * 2**20  # the bytes at the start, and at the end, of a log that are searched however long that takes
SEARCH_TIMEOUT = 8.0  # After this many seconds, the search goes on at the log's end.
STREAM_TIMEOUT = 5.0  # the seconds that reading a pipe may take in all, not counting the search
_CHUNK = 2**20
_COMPRESSED = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9", b"PK\x03\x04")
_CODE = re.compile(r"[a-zA-Z _:=(\[#]{0,30}([0-9]{1,3})[)\]. ]{0,3}")


def from_bytes(data: bytes) -> ReportedErrors:
    """Finds the errors in a short log."""
    search = LogSearch()
    search.search(data)
    return log_ranking.of_log(search.result())


def from_text(text: str) -> ReportedErrors:
    """Finds the errors in the text of --error. The text may be only the end of a message, or only its number."""
    if number := _CODE.fullmatch(text.strip()):
        errors = tuple(error for error in KNOWN_ERRORS if int(number[1]) in error.codes)
        if errors and "xid" not in text.lower():
            return ReportedErrors(errors)
    reports = [from_bytes(start + os.fsencode(text)) for start in (b"", b"CUDA error ", b"is/")]
    return next((report for report in reports if report.all_errors), reports[0])


def from_file(path: str) -> ReportedErrors:
    """Finds the errors in the file of --log. The path `-` means standard input."""
    search, name = LogSearch(), printable(path)
    try:
        descriptor = os.dup(0) if path == "-" else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            reader = _Reader(descriptor, name)
            for piece in _whole_lines(reader.chunks()):
                if piece is None:
                    search.skip()
                else:
                    search.search(piece)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise BadSetting(f"--log: {name}: {error.strerror}") from None
    where = "standard input" if path == "-" else name
    return log_ranking.of_log(search.result(), tuple(f"In {where}, {gap}." for gap in reader.gaps))


def _whole_lines(chunks: Iterable[bytes | None]) -> Iterator[bytes | None]:
    """Cuts the chunks anew, so that each ends with a whole line if it has one. None is passed on."""
    rest = b""
    for chunk in chunks:
        if chunk is None:
            yield from (rest, None)
            rest = b""
            continue
        end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r") + 1 or len(chunk)
        yield rest + chunk[:end]
        rest = chunk[end:]
    yield rest


class _Reader:
    """Reads a file or a pipe in chunks of one size, so that both are searched in the same way."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.gaps: list[str] = []  # phrases that say what was not searched
        self._descriptor, self._name = descriptor, name
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        # A pipe may never end. A terminal has no time limit, so that a user can paste text.
        self._time_left = None if self._is_file or os.isatty(descriptor) else STREAM_TIMEOUT
        self._has_ended = False

    def chunks(self) -> Iterator[bytes | None]:
        """Yields the log. If its search takes too long, yields None for the part that is left out, and then the end."""
        deadline, searched = time.monotonic() + SEARCH_TIMEOUT, 0
        while (searched < EACH_END or time.monotonic() < deadline) and (chunk := self._read()):
            if not searched and chunk.startswith(_COMPRESSED):
                raise BadSetting(f"--log: {self._name} is compressed; unpack it, or pipe its text to --log -")
            searched += len(chunk)
            yield chunk
        left_out, end = self._end()
        if left_out:
            self.gaps.append(
                f"{size(left_out)} after the first {size(searched)} were not searched, for lack of time. "
                f"The last {size(EACH_END)} were searched"
            )
            yield None
        yield from end

    def _end(self) -> tuple[int, deque[bytes]]:
        """Goes to the log's end. Returns how many bytes were left out, and the last chunks."""
        left_out, end, most_chunks = 0, deque[bytes](), EACH_END // _CHUNK + 1
        if self._is_file and not self._has_ended:
            unread = os.fstat(self._descriptor).st_size - os.lseek(self._descriptor, 0, os.SEEK_CUR)
            left_out = max(0, -(-unread // _CHUNK) - most_chunks) * _CHUNK
            os.lseek(self._descriptor, left_out, os.SEEK_CUR)
            self._time_left = STREAM_TIMEOUT  # A file that still grows may never end either.
        while chunk := self._read():
            end.append(chunk)
            if len(end) > most_chunks:
                left_out += len(end.popleft())
        return left_out, end

    def _read(self) -> bytes:
        """Returns the next chunk. Only the last chunk is short, and those after it are empty."""
        chunk = bytearray()
        while len(chunk) < _CHUNK and not self._has_ended:
            left, start = self._time_left, time.monotonic()
            if (left is not None and left <= 0) or not select.select([self._descriptor], [], [], left)[0]:
                self.gaps.append(f"only the text that arrived within {duration(STREAM_TIMEOUT)} was read")
                data = b""
            else:
                data = os.read(self._descriptor, _CHUNK - len(chunk))
            chunk += data
            self._has_ended = not data
            self._time_left = None if left is None else left - (time.monotonic() - start)
        return bytes(chunk)
