"""Finds the lines of a text that spell a known error, by its words or by its number."""

from __future__ import annotations

import re
import string
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from gpu_health.doctor.known_errors import KNOWN_ERRORS, KnownError, of_xid
from gpu_health.doctor.log_lines import LONGEST_LINE
from gpu_health.sources import kernel_lines

# Words are compared without the bytes between them. They then match in any code page, and however they were wrapped.
_NOT_WORDS = bytes(set(range(256)) - set((string.ascii_letters + string.digits + "_\n").encode()))
_NOT_LETTERS = _NOT_WORDS + string.digits.encode() + b"\n"
# Most spellings have one of these words. One search for such a word can then rule out many spellings.
_SHARED_WORDS = (b"cuda_error_", b"cudaerror", b"_status_", b"nccl", b"nvml", b"mps", b"device", b"driver", b"gpu",
                 b"cuda", b"memory", b"launch", b"error")  # fmt: skip
_CODE = re.compile(
    rb"cu(?:da (?:runtime |driver )?(?:error|failure)|init|dagetdevicecount)(?:\(0?\))?"
    rb"(?:[ :=(#]{1,3}(?:failed|returned|with|error|code|result)){0,4}[ :=(#]{1,3}([0-9]{1,3})(?![0-9a-z%]|\.[0-9])"
)
_XID = re.compile(rb"xid(?<![a-z]xid) (?:\(pci:[0-9a-f:.]{1,20}\): )?([0-9]{1,3})\b")
NUMBER_PATTERNS = (_CODE, _XID)  # They match text in lower case.


class Spelling(NamedTuple):
    """One way in which a known error is written."""

    error: KnownError
    pattern: re.Pattern[bytes]  # matches the words without the bytes between them
    letters: bytes  # letters that every match has
    shared_word: bytes  # the first of _SHARED_WORDS among these letters, or empty


class Hit(NamedTuple):
    """A known error, and the numbers of the lines on which its words begin and end."""

    error: KnownError
    first_line: int
    last_line: int


def _spelling(error: KnownError, words: str, before: bytes = b"") -> Spelling:
    text = words.lower().encode()
    letters = text.translate(None, _NOT_LETTERS)
    shared_word = next((word for word in _SHARED_WORDS if word in letters), b"")
    return Spelling(error, re.compile(before + text.translate(None, _NOT_WORDS)), letters, shared_word)


def _spellings_of(error: KnownError) -> Iterator[Spelling]:
    yield from (_spelling(error, words) for words in error.spellings)
    if error.common_words:
        yield _spelling(error, error.common_words, rb"cuda(?:driver|runtime)?(?:error|failure)[0-9]{0,3}")
        yield from (_spelling(error, f"error {code} {error.common_words}") for code in error.codes)


_SPELLINGS = tuple(spelling for error in KNOWN_ERRORS for spelling in _spellings_of(error))


def possible_in(text: bytes) -> list[Spelling]:
    """Quickly returns the spellings that a text in lower case may have. The text's digits do not matter."""
    letters = text.translate(None, _NOT_LETTERS)
    shared = {word for word in (b"", *_SHARED_WORDS) if word in letters}
    return [spelling for spelling in _SPELLINGS if spelling.shared_word in shared and spelling.letters in letters]


def by_words(text: bytes, spellings: Sequence[Spelling]) -> list[Hit]:
    """Returns each place where the text has one of these spellings, in the text's order."""
    if not spellings:
        return []
    lines = text.lower().translate(None, _NOT_WORDS).split(b"\n")
    words, ends = b"".join(lines), list(accumulate(map(len, lines)))
    places = [(match.span(), spelling.error) for spelling in spellings for match in spelling.pattern.finditer(words)]
    places.sort(key=lambda place: place[0][0])
    return [Hit(error, bisect_right(ends, start), bisect_right(ends, end - 1)) for (start, end), error in places]


def by_number(line: bytes) -> list[KnownError]:
    """Returns the errors that one line gives by number: the codes of CUDA errors, and an Xid from the kernel log."""
    text = line.lower()
    codes = dict.fromkeys(int(match[1]) for match in _CODE.finditer(text))
    errors = [error for code in codes for error in KNOWN_ERRORS if code in error.codes]
    if xid := _XID.search(text):
        record = line[xid.start() : xid.start() + LONGEST_LINE].decode(errors="replace")
        errors.append(of_xid(int(xid[1]), kernel_lines.is_fatal(int(xid[1]), record)))
    return errors
