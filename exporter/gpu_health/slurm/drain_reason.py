"""How findings read in a drain reason."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gpu_health.scheduling.findings import LEFTOVER, SEPARATOR, Card, Finding, describe

# Marked at both ends, so that whoever adds a note to the reason takes the drain over.
_OPENING, _CLOSING = "gpu-health: ", " (auto)"
_NOTE = "not resumed: "
_LEFTOVER_TEXT = re.compile(r"job (\S+) left (?:pid ([0-9 ]+)|([0-9]{1,9}) MiB)")


def drain_reason(findings: Iterable[Finding], note: str = "") -> str:
    return _OPENING + SEPARATOR.join(filter(None, [describe(findings), note and _NOTE + note])) + _CLOSING


def is_our_reason(reason: str) -> bool:
    return reason.startswith(_OPENING) and reason.endswith(_CLOSING)


def from_reason(reason: str) -> list[Finding]:
    """For a drain of ours that has no record: release 0.1.0 kept none. What isn't understood is the whole node's."""
    found = []
    for part in reason[len(_OPENING) : -len(_CLOSING)].partition(SEPARATOR + _NOTE)[0].split(SEPARATOR):
        named, _, what = part.rpartition(": ")
        labels = re.split(r", | and ", named.removeprefix("GPU "))
        if not named.startswith("GPU ") or labels[-1].endswith(" more"):
            found.append(Finding(what))
        elif left := _LEFTOVER_TEXT.fullmatch(what):
            pids = tuple(int(pid[:9]) for pid in (left[2] or "").split())
            found.append(Finding(LEFTOVER, Card(labels[0]), left[1], pids, int(left[3] or 0) << 20))
        else:
            found += [Finding(name, Card(label)) for label in labels for name in what.split(", ")]
    return found
