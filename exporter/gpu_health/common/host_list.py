"""Reads lists of names in Slurm's syntax, such as gpu[01-16,20],login1 or /dev/nvidia[0-3], and files of nodes."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator

from gpu_health.common.files import decode_text

MAX_NODES = 20_000
_LONGEST_SLURM_RANGE = 65536  # Slurm refuses a longer range.
# Matches ranges in brackets. An IPv6 address in brackets does not match, because it has colons.
RANGES = re.compile(r"\[([^\[\]:]*)\]")
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?\s*")
_ENTRY = re.compile(r"(?:\[[^\[\]]*\]|[^\s,;])+")
# The headings that can mark a table's column of nodes, in order of preference.
_HEADINGS = ("url", "instance", "target", "fqdn", "hostname", "nodename", "nodelist", "host", "node", "address", "name")
_MAX_TITLE_LINES = 10
_LONGEST_LINE = 65536


def expand(host_list: str) -> Iterator[str]:
    """Yields each name: gpu[08-10] gives gpu08, gpu09 and gpu10. Raises ValueError for a bad or a huge range."""
    for entry in _ENTRY.findall(host_list):
        yield from _expand_entry(entry, MAX_NODES)


def contains(host_list: str, name: str) -> bool:
    """Returns whether the list has the name. Raises ValueError for a bad range in an entry that could match."""
    entries = (entry for entry in _ENTRY.findall(host_list) if name.startswith(entry.partition("[")[0]))
    return any(name in _expand_entry(entry, _LONGEST_SLURM_RANGE) for entry in entries)


def _expand_entry(entry: str, most: int) -> Iterator[str]:
    """Returns the names in one entry. The names are counted first, so that a huge entry is refused at once."""
    choices: list[list[str]] = []
    count = 1
    # The pieces alternate between plain text and the text inside brackets.
    for place, piece in enumerate(RANGES.split(entry)):
        if place % 2 == 0:
            choices.append([piece])
            continue
        ranges = [_parse_range(text) for text in piece.split(",")]
        count *= sum(len(numbers) for numbers, _ in ranges)
        if count > most:
            raise ValueError(f"it expands to more than the limit of {most} names")
        choices.append([str(number).zfill(width) for numbers, width in ranges for number in numbers])
    return map("".join, itertools.product(*choices))


def _parse_range(text: str) -> tuple[range, int]:
    """Returns the numbers of a range such as 08-10, and how many digits each is written with."""
    found = _RANGE.fullmatch(text)
    if not found or not (numbers := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise ValueError("expected rising numbers in the brackets, as in gpu[01-16,20]")
    return numbers, len(found[1])


def _cells(line: str, delimiter: str | None) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if delimiter else line.split()
    return [cell.strip().strip("\"'") for cell in cells]


def _column_of_nodes(line: str) -> tuple[str | None, int] | None:
    """Returns the delimiter and the index of the column of nodes, or None if the line is not a table's header.

    The delimiter is None if spaces separate the cells.
    """
    for delimiter in (next((mark for mark in "\t;,|" if mark in line), ","), None):
        headings = [re.sub(r"[\s_-]", "", cell.lower()) for cell in _cells(line, delimiter)]
        for heading, ending in itertools.product(_HEADINGS, ("", "s", "es")):
            if heading + ending in headings:
                return delimiter, headings.index(heading + ending)
    return None


def in_file(data: bytes) -> Iterator[tuple[int, str]]:
    """Returns each host list in a file, with its line number.

    The file has one host list on each line, or is a table with a column of nodes. Raises ValueError.
    """
    text = decode_text(data).rstrip("\x1a").replace("\0", "\ufffd")
    for number, line in enumerate(text.splitlines(), 1):
        if len(line) > _LONGEST_LINE:
            raise ValueError(f"line {number}: it is longer than the limit of {_LONGEST_LINE} characters")
    uncommented = (re.sub(r'(^"?|\s)#.*', "", line.lstrip("\ufeff")) for line in text.splitlines())
    lines = [(number, line) for number, line in enumerate(uncommented, 1) if re.search(r"[^\s,;|\"=-]", line)]
    # The last line that looks like a header is used, because a title such as "GPU nodes" looks like a header too.
    for place, (_, header) in reversed(list(enumerate(lines[:_MAX_TITLE_LINES]))):
        if column := _column_of_nodes(header):
            first = next(earlier for earlier in range(place + 1) if lines[earlier][1] == header)
            for number, above in lines[:first]:
                # Lines above the header are skipped as titles. A line that looks like a node's name is an error
                # instead, because a skipped node would never be checked.
                if re.fullmatch(r"\s*[^\s,;]*[0-9]\]?\s*", above):
                    raise ValueError(
                        f"line {number}: is it a node or a title? Move a node below the heading; put a # before a title"
                    )
            return _in_table([row for row in lines[first:] if row[1] != header], *column)
    return _in_list(lines)


def _in_table(rows: list[tuple[int, str]], delimiter: str | None, column: int) -> Iterator[tuple[int, str]]:
    for number, row in rows:
        # The comma in gpu[1,3] is hidden while the row is split. A spreadsheet quotes such a cell, but a person does
        # not.
        cells = _cells(RANGES.sub(lambda ranges: ranges[0].replace(",", "\ue000"), row), delimiter)
        if row.count('"') % 2:
            raise ValueError(f"line {number}: a quote is not closed; a cell can't have several lines")
        if number == rows[-1][0] and cells[0].lower().removeprefix("grand ") == "total":
            return
        if column >= len(cells) or not cells[column]:
            raise ValueError(f"line {number}: column {column + 1} names no node; put a # before a title or a note")
        yield number, _require_one_list(number, cells[column].replace("\ue000", ","))


def _in_list(lines: list[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    for number, line in lines:
        # An MPI host file or an Ansible inventory has words such as slots=8 after the name.
        yield number, _require_one_list(number, re.sub(r"(?<=\s)\w+=\S*|[\"']", "", line))


def _require_one_list(number: int, text: str) -> str:
    """Returns the text. Raises ValueError if two of its words are separated by spaces instead of a comma.

    Such words may be a title or other columns, so they must not be contacted as nodes.
    """
    if re.search(r"[^\s,;]\s+[^\s,;]", RANGES.sub("[]", text)):
        raise ValueError(
            f"line {number}: it has several words; put commas between nodes, a # before a title or a note, "
            "and a heading such as 'node' over a table's column of nodes"
        )
    return text
