"""Goes through a log piece by piece, and notes its known errors, its endings, and the progress between them.

A long log repeats a few lines with other numbers. So the search first looks at the lines' shapes, in which every digit
is 0, and at each shape only once. Only a piece in which that finds something is gone through line by line.
"""

from __future__ import annotations

import re
import string
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from gpu_health.doctor import log_lines, log_spellings
from gpu_health.doctor.known_errors import KnownError
from gpu_health.doctor.log_lines import Sign
from gpu_health.doctor.log_marks import SURE_PROGRESS, Ending, Handling, Mark, SearchedLog

_MOST_MARKS = 10_000
_OVERLAP = 256  # the bytes of one piece that are searched again with the next, for an error that spans both
_RETRY_WITHIN = 6  # A line that announces a retry is about the errors in this many lines before it.
_MOST_LINES_COUNTED = 20_000  # Progress is counted in only this many lines between two marks of one piece.
_COLOUR = re.compile(rb"\x1b\[[0-9;]{0,30}[A-Za-z]")
_SHAPE = bytes.maketrans(
    (string.ascii_uppercase + string.digits).encode(), (string.ascii_lowercase + "0" * 10).encode()
)


def _plain(piece: bytes) -> bytes:
    """Removes colours and the zero bytes of UTF-16. Each update of a progress bar becomes a line."""
    piece = piece.translate(None, b"\0") if b"\0" in piece else piece
    piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in piece else piece
    return _COLOUR.sub(b"", piece) if b"\x1b" in piece else piece


def _lines_with(text: bytes, patterns: Iterable[re.Pattern[bytes]] = (), words: Iterable[bytes] = ()) -> set[bytes]:
    """Returns the lines of the text that have one of the patterns or words."""

    def line_at(place: int) -> tuple[bytes, int]:
        end = text.find(b"\n", place) % (len(text) + 1)
        return text[text.rfind(b"\n", 0, place) + 1 : end], end

    lines = set()
    for pattern in (*patterns, *(re.compile(re.escape(word)) for word in words if word in text)):
        end = 0
        while match := pattern.search(text, end):
            line, end = line_at(match.start())
            lines.add(line)
    return lines


class LogSearch:
    """The search of one log. Its memory does not grow with the log."""

    def __init__(self) -> None:
        self._marks: OrderedDict[Mark, None] = OrderedDict()  # An error that repeats without progress is one mark.
        self._errors: dict[KnownError, None] = {}
        self._progress = self._progress_at_last_mark = 0
        self._overlap = b""
        self._line_number = 0
        self._recent: dict[Mark, int] = {}  # the marks that a retry could be about, with their lines' numbers
        self._in_traceback = self._is_chained = False

    def result(self) -> SearchedLog:
        return SearchedLog(tuple(self._marks), self._progress, tuple(self._errors))

    def skip(self) -> None:
        """Notes that a long part of the log is left out. The job went on for that long, so it counts as progress."""
        self._progress += SURE_PROGRESS
        self._overlap = b""

    def search(self, piece: bytes) -> None:
        """Searches the next piece of the log. A piece should end with a whole line."""
        text = self._overlap + b"\n" + _plain(piece).removesuffix(b"\n")  # Line 0 is the overlap.
        self._overlap = text[-_OVERLAP:].replace(b"\n", b" ")
        shapes = text.translate(_SHAPE).split(b"\n")
        distinct = b"\n".join(dict.fromkeys(shapes))
        errors = _errors_by_line(text, shapes, distinct)
        signed = ((shape, log_lines.sign_of(shape)) for shape in _lines_with(distinct, words=log_lines.SIGN_WORDS))
        signs = {shape: sign for shape, sign in signed if sign}
        notable = {number for number, shape in enumerate(shapes) if number and shape in signs} if signs else set()
        handlings: dict[bytes, Handling] = {}
        progress: dict[bytes, int] = {}
        first_number, counted_to = self._line_number, 1
        for number in sorted(notable | errors.keys()):
            self._count_progress(shapes[counted_to:number], progress)
            shape, counted_to, self._line_number = shapes[number], number + 1, first_number + number
            if number in errors:
                if shape not in handlings:
                    handlings[shape] = log_lines.handling_of(shape)
                self._note_errors(errors[number], handlings[shape])
            else:
                self._note_sign(signs[shape], shape)
        self._count_progress(shapes[counted_to:], progress)
        self._line_number = first_number + len(shapes) - 1

    def _count_progress(self, shapes: Sequence[bytes], known: dict[bytes, int]) -> None:
        for shape in shapes[:_MOST_LINES_COUNTED] if self._marks else ():
            if self._progress - self._progress_at_last_mark >= SURE_PROGRESS:
                return
            if shape not in known:
                known[shape] = log_lines.progress_of(shape)
            self._progress += known[shape]

    def _add(self, mark: Mark) -> None:
        self._marks[mark], self._progress_at_last_mark = None, self._progress
        if len(self._marks) > _MOST_MARKS:
            self._marks.popitem(last=False)

    def _note_errors(self, errors: Iterable[KnownError], handling: Handling) -> None:
        oldest = self._line_number - _RETRY_WITHIN
        self._recent = {mark: number for mark, number in self._recent.items() if number >= oldest}
        for error in errors:
            self._errors[error] = None
            self._add(mark := Mark(error, handling, self._progress))
            self._recent[mark] = self._line_number
        if handling in ("raised", "fatal"):
            self._in_traceback = self._is_chained = False

    def _note_sign(self, sign: Sign, shape: bytes) -> None:
        if sign == "traceback":
            self._in_traceback = True
        elif sign == "chained":
            self._is_chained = True
        elif sign == "retry":
            self._note_retry()
        elif sign in ("exception", "outside_exception", "second_hand"):
            handling = log_lines.handling_of(shape)
            is_fatal = handling == "fatal" or (self._in_traceback and handling in ("raised", "printed"))
            if sign != "second_hand" and is_fatal and not self._is_chained:
                ending: Ending = "other_error" if sign == "exception" else "outside_error"
                self._add(mark := Mark(ending, "fatal" if handling == "fatal" else "raised", self._progress))
                self._recent = {mark: self._line_number}
            if is_fatal:
                self._in_traceback = self._is_chained = False
        else:
            self._add(Mark(sign, "raised", self._progress))

    def _note_retry(self) -> None:
        for mark, number in self._recent.items():
            if self._line_number - number <= _RETRY_WITHIN and mark.handling in ("printed", "raised"):
                self._marks.pop(mark, None)
                if isinstance(mark.what, KnownError):
                    self._add(mark._replace(handling="handled"))
        self._recent = {}


def _errors_by_line(text: bytes, shapes: Sequence[bytes], distinct: bytes) -> dict[int, list[KnownError]]:
    """Returns the known errors by the number of their line. A line's words count before the numbers that it gives."""
    errors: dict[int, list[KnownError]] = {}
    for hit in log_spellings.by_words(text, log_spellings.possible_in(distinct)):
        if hit.last_line:
            errors.setdefault(max(1, hit.first_line), []).append(hit.error)
    return dict(_numbered_errors(text, shapes, distinct)) | errors


def _numbered_errors(text: bytes, shapes: Sequence[bytes], distinct: bytes) -> Iterator[tuple[int, list[KnownError]]]:
    if numbered := _lines_with(distinct, log_spellings.NUMBER_PATTERNS):
        for number, line in enumerate(text.split(b"\n")):
            if number and shapes[number] in numbered and (errors := log_spellings.by_number(line)):
                yield number, errors
