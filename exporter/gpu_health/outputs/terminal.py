"""Writes the status document as text for a terminal."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from gpu_health.common.text import printable
from gpu_health.model.status import ConditionStatus, Status
from gpu_health.outputs import phrases
from gpu_health.status.fleet import NodeRow
from gpu_health.status.summary import CANNOT_TELL, FAILED, FINE

_COLOURS = {
    "ready": "32",
    "busy": "34",
    "degraded": "33",
    "unknown": "35",
    "unavailable": "1;31",
    "unreachable": "1;35",
}
_HEADLINE_STATES = {FINE: "ready", FAILED: "unavailable", CANNOT_TELL: "unknown"}
_LONGEST_LINE = 4096
_WIDEST = 110
_ROWS_THAT_SET_WIDTHS = 5000


def paint(text: str, state: str) -> str:
    """Returns the text in the colour of the state, if the output is a terminal that wants colour."""
    if (
        state not in _COLOURS
        or not sys.stdout.isatty()
        or os.environ.get("NO_COLOR")
        or os.environ.get("TERM") == "dumb"
    ):
        return text
    return f"\033[{_COLOURS[state]}m{text}\033[0m"


def line(text: object) -> str:
    """Returns the text as one line that is safe to print."""
    return printable(text, _LONGEST_LINE)


def paragraph(text: str, indent: str = "") -> str:
    """Wraps the text to the terminal's width. In a pipe the text stays on one line, so that grep works."""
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
    """Yields the lines of a table. Only the first rows decide the widths, so that any number of rows can be printed."""
    cells = ([line("-" if cell in (None, "") else cell) for cell in row] for row in rows)
    first = [list(headings), *itertools.islice(cells, _ROWS_THAT_SET_WIDTHS)]
    widths = [*(max(map(len, column)) for column in list(zip(*first, strict=True))[:-1]), 0]
    for row in itertools.chain(first, cells):
        yield "  ".join(
            paint(cell, cell) + " " * (width - len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()


def findings(status: Status, with_fixes: bool = True) -> Iterator[str]:
    """Yields the lines that describe each condition of the node and of its GPUs."""
    conditions_by_name = [("Node" if with_fixes else "Here", status["conditions"])]
    conditions_by_name += [(phrases.gpu_name(gpu), gpu["conditions"]) for gpu in status["gpus"]]
    for name, conditions in conditions_by_name:
        for condition in conditions:
            yield ""
            yield paint(line(f"{name}: {condition['reason']} ({condition['effect']})"), condition["effect"])
            yield paragraph(condition["message"], "  ")
            if with_fixes:
                yield from _fix(condition)


def _fix(condition: ConditionStatus) -> Iterator[str]:
    """Yields the steps of a fix. Each command has its own line and is never wrapped, so that it can be pasted."""
    for place, step in enumerate(condition["steps"]):
        yield f"  {'     ' if place else 'Fix: '}{line(step['text'])}{':' if 'command' in step else '.'}"
        if "command" in step:
            yield f"         {line(step['command'])}"


def report(status: Status) -> Iterator[str]:
    """Yields the lines that `check` prints after its first line."""
    rows = [
        (
            gpu["gpu"],
            gpu["pci_bus_id"],
            gpu["state"],
            phrases.mode(gpu),
            phrases.memory(gpu),
            phrases.probes(gpu),
            phrases.gpu_proof(gpu, status),
            phrases.users(gpu, 1),
        )
        for gpu in status["gpus"]
    ]
    if rows:
        yield ""
        yield from table(("GPU", "PCI ADDRESS", "STATE", "MODE", "MEMORY", "PROBE", "PROOF", "USED BY"), rows)
    yield from findings(status)
    if notes := phrases.notes(status):
        yield ""
        yield from map(paragraph, notes)


def print_verdict(status: Status, exit_status: int, headline: str, as_json: bool, **more_keys: object) -> None:
    if as_json:
        print(json.dumps({"summary": headline, **more_keys, **status}, indent=2))
    else:
        print(paint(line(headline), _HEADLINE_STATES[exit_status]), *report(status), sep="\n")


def print_fleet(nodes: Sequence[NodeRow], exit_status: int, headline: str, as_json: bool) -> None:
    if as_json:
        # Print one line for each node. That suits grep, and indenting the JSON would take seconds for a large fleet.
        rows = ",\n".join(map(json.dumps, nodes))
        print(f'{{"summary": {json.dumps(headline)}, "nodes": [\n{rows}\n]}}')
        return
    cells = [
        (node["node"], node["state"], node["tally"] + (" (demo)" if node["demo"] else ""), node["problems"])
        for node in nodes
    ]
    print(paint(line(headline), _HEADLINE_STATES[exit_status]), end="\n\n")
    print(*table(("NODE", "STATE", "GPUS", "PROBLEMS"), cells), sep="\n")
