"""The status document as text for a terminal."""

from __future__ import annotations

import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from gpu_health.outputs import phrases
from gpu_health.outputs.phrases import Document
from gpu_health.text import printable

_COLOURS = {"ready": "32", "busy": "34", "degraded": "33", "unknown": "35", "unavailable": "1;31"}
_LONGEST_LINE = 4096
_WIDEST = 110


def paint(text: str, state: str) -> str:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\033[{_COLOURS[state]}m{text}\033[0m" if coloured and state in _COLOURS else text


def line(text: object) -> str:
    return printable(text, _LONGEST_LINE)


def paragraph(text: str, indent: str = "") -> str:
    """Wrapped for people. In a pipe it stays one line, for grep."""
    if not sys.stdout.isatty():
        return indent + line(text)
    width = min(shutil.get_terminal_size().columns, _WIDEST)
    return textwrap.fill(
        line(text),
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    cells = [list(headings), *([line("-" if cell in (None, "") else cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(
            paint(cell, cell) + " " * (width - len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()


def findings(document: Document, with_fixes: bool = True) -> Iterator[str]:
    holders = [
        ("Node" if with_fixes else "Here", document),
        *((phrases.gpu_name(gpu), gpu) for gpu in document["gpus"]),
    ]
    for name, holder in holders:
        for condition in holder["conditions"]:
            yield ""
            yield paint(line(f"{name}: {condition['reason']} ({condition['effect']})"), condition["effect"])
            yield paragraph(condition["message"], "  ")
            if with_fixes:
                yield f"  Fix: {line(condition['fix'])}"  # never wrapped, so that it can be pasted


def report(document: Document) -> Iterator[str]:
    """What `check` prints after its first line."""
    rows = [
        (
            gpu["gpu"],
            gpu["pci_bus_id"],
            gpu["state"],
            phrases.mode(gpu),
            phrases.memory(gpu),
            phrases.probe(gpu),
            phrases.users(gpu, 1),
        )
        for gpu in document["gpus"]
    ]
    if rows:
        yield ""
        yield from table(("GPU", "PCI ADDRESS", "STATE", "MODE", "MEMORY", "PROBE", "USED BY"), rows)
    yield from findings(document)
    if notes := phrases.notes(document):
        yield ""
        yield from map(paragraph, notes)
