"""Finds the known errors in a user's own text or job log. The text itself is never stored or shown."""

from __future__ import annotations

import os
import re
import select
import stat
import string
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from gpu_health.common.errors import BadSetting
from gpu_health.common.text import duration, printable, size
from gpu_health.doctor.known_errors import KNOWN_ERRORS, KnownError, of_xid
from gpu_health.sources import kernel_lines

EACH_END = 16 * 2**20  # the bytes that are read from the start, and from the end, of a long log
STREAM_TIMEOUT, SKIM_TIMEOUT = 5.0, 2.0
_CHUNK, _OVERLAP = 2**20, 256
_MOST_NUMBERS = 100
_LONGEST_RECORD = 1024  # the longest line of the kernel log, in bytes
_PLAIN_ERROR = re.compile(rb"CUDA(?: error|_ERROR| out of).{0,200}")
_COMPRESSED = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9", b"PK\x03\x04")
_COLOUR = re.compile(rb"\x1b\[[0-9;]{0,30}[A-Za-z]")
_NOT_WORDS = bytes(set(range(256)) - set((string.ascii_letters + string.digits + "_").encode()))
_CODE = re.compile(r"[a-zA-Z _:=(\[#]{0,30}([0-9]{1,3})[)\]. ]{0,3}")
# _CODE_IN_A_LOG and _XID match text in lower case. _COMMON_WORDS_AFTER_CUDA matches the output of `_squeeze`.
_CODE_IN_A_LOG = re.compile(
    rb"cu(?:da (?:runtime |driver )?(?:error|failure)|init|dagetdevicecount)(?:\(0?\))?"
    rb"(?:[ :=(#]{1,3}(?:failed|returned|with|error|code|result)){0,4}[ :=(#]{1,3}([0-9]{1,3})(?![0-9a-z%]|\.[0-9])"
)
_XID = re.compile(rb"xid(?<![a-z]xid) (?:\(pci:[0-9a-f:.]{1,20}\): )?([0-9]{1,3})\b")
_COMMON_WORDS_AFTER_CUDA = re.compile(
    rb"cuda(?:driver|runtime)?(?:error|failure)[0-9]{0,3}(%b)"
    % b"|".join(error.common_words.replace(" ", "").encode() for error in KNOWN_ERRORS if error.common_words)
)


class ReportedErrors(NamedTuple):
    """The known errors that were found in the text and the logs that the user gave."""

    errors: tuple[KnownError, ...]  # the errors that may have ended the job, likeliest root cause first
    gaps: tuple[str, ...] = ()  # sentences that say which parts of a log were not read
    survived: tuple[KnownError, ...] = ()  # the errors that the job outlived


def _squeeze(data: bytes) -> bytes:
    """Keeps only ASCII letters, digits and _, in lower case.

    Text then matches whatever its encoding (UTF-16 or any code page), colours and line wrapping.
    """
    return _COLOUR.sub(b"", data.replace(b"\0", b"")).translate(None, _NOT_WORDS).lower()


def find_errors(data: bytes) -> tuple[KnownError, ...]:
    """Returns the known errors in the order in which they first occur, because one error leads to the next.

    Errors that usually follow others come last.
    """
    text, found = _squeeze(data), []
    common_word_places: dict[bytes, int] = {}
    for match in _COMMON_WORDS_AFTER_CUDA.finditer(text):
        common_word_places.setdefault(match[1], match.start())
    for error in KNOWN_ERRORS:
        numbered = [f"error {code} {error.common_words}" for code in error.codes if error.common_words]
        places = [text.find(_squeeze(spelling.encode())) for spelling in (*error.spellings, *numbered)]
        places.append(common_word_places.get(_squeeze(error.common_words.encode()), -1))
        if max(places) >= 0:
            found.append((error.secondary, min(place for place in places if place >= 0), error))
    return tuple(error for *_, error in sorted(found, key=lambda entry: entry[:2])) or _by_number(data)


def _by_number(data: bytes) -> tuple[KnownError, ...]:
    """Finds errors by number: the CUDA error codes that a program printed, and an Xid from the kernel log."""
    original = data.replace(b"\0", b"")
    text = original.lower()
    codes = (int(match[1]) for match in islice(_CODE_IN_A_LOG.finditer(text), _MOST_NUMBERS))
    errors = [error for code in codes for error in KNOWN_ERRORS if code in error.codes]
    if xid := _XID.search(text):
        record = original[xid.start() : xid.start() + _LONGEST_RECORD].splitlines()[0].decode(errors="replace")
        errors.append(of_xid(int(xid[1]), kernel_lines.is_fatal(int(xid[1]), record)))
    return tuple(dict.fromkeys(errors))


def from_text(text: str) -> ReportedErrors:
    """Finds the errors in the text of --error. The text may be only the end of a message, or only its number."""
    if number := _CODE.fullmatch(text.strip()):
        errors = tuple(error for error in KNOWN_ERRORS if int(number[1]) in error.codes)
        if errors and "xid" not in text.lower():
            return ReportedErrors(errors)
    data = os.fsencode(text)
    return ReportedErrors(find_errors(data) or find_errors(b"CUDA error " + data) or find_errors(b"is/" + data))


def from_file(path: str) -> ReportedErrors:
    """Finds the errors in the file of --log. The path `-` means standard input."""
    try:
        descriptor = os.dup(0) if path == "-" else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            data, gap = _read(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise BadSetting(f"--log: {printable(path)}: {error.strerror}") from None
    if data.startswith(_COMPRESSED):
        raise BadSetting(f"--log: {printable(path)} is compressed; unpack it, or pipe its text to --log -")
    return ReportedErrors(find_errors(data), (f"In {printable(path)}, {gap}.",) if gap else ())


def combined(reports: Iterable[ReportedErrors]) -> ReportedErrors:
    """Joins the errors from several texts and logs, without repeats."""
    errors, gaps, _ = zip(*reports, strict=True)
    in_order = dict.fromkeys(error for some in errors for error in some)
    return ReportedErrors(tuple(sorted(in_order, key=lambda error: error.secondary)), sum(gaps, ()))


def _read(descriptor: int) -> tuple[bytes, str]:
    """Returns the log's content (only both ends of a long log), and a phrase that says what was not read."""
    middle = f"only the first and the last {size(EACH_END)} were read in full"
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_size > 2 * EACH_END:
        last = status.st_size - EACH_END
        parts = (
            os.pread(descriptor, EACH_END, 0),
            *_skim(descriptor, EACH_END, last),
            os.pread(descriptor, EACH_END, last),
        )
        return b"".join(parts), middle
    head, tail, tail_size, gap = bytearray(), deque[bytes](), 0, ""
    try:
        for chunk in _chunks(descriptor):
            if len(head) < EACH_END:
                head += chunk
                continue
            tail.append(chunk)
            tail_size += len(chunk)
            while tail_size - len(tail[0]) >= EACH_END:
                tail_size, gap = tail_size - len(tail.popleft()), middle
    except TimeoutError:
        gap = f"only the text that arrived within {duration(STREAM_TIMEOUT)} was read"
    return b"".join([head, *tail]), gap


def _skim(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    """Quickly searches the middle of a long log until SKIM_TIMEOUT. Yields each chunk's first match of _PLAIN_ERROR."""
    deadline = time.monotonic() + SKIM_TIMEOUT
    for offset in range(start, end, _CHUNK):
        if time.monotonic() > deadline:
            return
        if found := _PLAIN_ERROR.search(os.pread(descriptor, _CHUNK + _OVERLAP, offset)):
            yield found[0]


def _chunks(descriptor: int) -> Iterator[bytes]:
    """Yields the input in chunks.

    Raises TimeoutError after a time limit, because a pipe may never end. A terminal has no time limit, so that a user
    can paste text.
    """
    deadline = None if os.isatty(descriptor) else time.monotonic() + STREAM_TIMEOUT
    while True:
        left = None if deadline is None else deadline - time.monotonic()
        if (left is not None and left <= 0) or not select.select([descriptor], [], [], left)[0]:
            raise TimeoutError
        if not (chunk := os.read(descriptor, _CHUNK)):
            return
        yield chunk
