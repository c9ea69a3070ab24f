"""Writes the drain reason that the hooks give to Slurm, and recognises and parses such a reason."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from gpu_health.model.incidents import STARTS, RepairStep
from gpu_health.status.findings import LEFTOVER, SEPARATOR, Card, Finding, describe

# The hooks mark both ends of a drain reason. If an admin adds text at either end, the drain becomes the admin's, and
# the hooks leave it alone.
_OPENING, _CLOSING = "gpu-health: ", " (auto)"
_NOTE = re.compile(r"; (?:(repairing)(?: \(([a-z ]+)\))?|not resumed(?: after ([a-z ]+))?)(?:: |$)")
_MORE = "and more"
# What Slurm itself appends to a reason. " : reboot complete" is not here, because it means that an admin asked for the
# node to stay DOWN after the reboot.
_SLURMS_SUFFIXES = re.compile(r"( : (reboot issued|reboot timed out|Not responding|ResumeTimeout reached))+$")
_GAVE_UP_WAITING = re.compile("reboot timed out|ResumeTimeout reached")
_LONGEST = 220  # Slurm's database keeps 255 bytes of a reason, and Slurm may append to the reason.
_LONGEST_NOTE = 160  # This leaves about 40 characters for the findings.
_LEFTOVER_TEXT = re.compile(r"job (\S+) left (?:pid ([0-9 ]+)|([0-9]{1,9}) MiB)")


class Note(NamedTuple):
    """The end of a drain reason, which says where the node stands."""

    text: str = ""  # what the repair is doing, or why the node is not resumed
    is_repairing: bool = False
    tried: tuple[RepairStep, ...] = ()  # the repair steps of this drain

    def __str__(self) -> str:
        steps = " and ".join(self.tried)
        if self.is_repairing:
            start = f"repairing ({steps})" if steps else "repairing"
        else:
            start = f"not resumed after {steps}" if steps else "not resumed"
        return f"{start}: {self.text}" if self.text else start if steps else ""


NO_NOTE = Note()


def write(findings: Iterable[Finding], note: Note = NO_NOTE) -> str:
    """Returns the drain reason that names these findings."""
    ending = (f"{SEPARATOR}{note}"[:_LONGEST_NOTE] if str(note) else "") + _CLOSING
    if len(causes := describe(findings)) > (room := _LONGEST - len(_OPENING + ending)):
        shortened = causes[: room - len(SEPARATOR + _MORE)]
        causes = (shortened.rpartition(SEPARATOR)[0] or shortened) + SEPARATOR + _MORE
    return _OPENING + causes + ending


def without_suffixes(reason: str) -> str:
    """Returns the reason as it was before Slurm appended anything to it."""
    return _SLURMS_SUFFIXES.sub("", reason)


def is_ours_after_a_slow_boot(reason: str) -> bool:
    """Says whether Slurm has appended to the hooks' reason that it gave up waiting for the node to boot."""
    return is_from_hooks(own := without_suffixes(reason)) and bool(_GAVE_UP_WAITING.search(reason, len(own)))


def is_from_hooks(reason: str) -> bool:
    return reason.startswith(_OPENING) and reason.endswith(_CLOSING)


def parse_note(reason: str) -> Note:
    """Returns the note of a drain reason. It is empty if the reason has no note, or is not from the hooks."""
    if not (is_from_hooks(reason) and (found := _NOTE.search(inner := reason[: -len(_CLOSING)]))):
        return NO_NOTE
    named = (found[2] or found[3] or "").split()
    return Note(inner[found.end() :], bool(found[1]), tuple(step for step in STARTS if step in named))


def parse(reason: str) -> list[Finding]:
    """Returns the findings in a drain reason that the hooks wrote.

    This is needed for other nodes, and when this node has no saved record of its drain. A part of the reason that names
    no GPU, or that does not list all of its GPUs, gives findings about the whole node.
    """
    found = []
    for part in _NOTE.split(reason[len(_OPENING) : -len(_CLOSING)], maxsplit=1)[0].split(SEPARATOR):
        named, _, what = part.rpartition(": ")
        labels = re.split(r", | and ", named.removeprefix("GPU "))
        if not named.startswith("GPU ") or labels[-1].endswith(" more"):
            found += [Finding(name) for name in what.split(", ")]
        elif left := _LEFTOVER_TEXT.fullmatch(what):
            pids = tuple(int(pid[:9]) for pid in (left[2] or "").split())
            found.append(Finding(LEFTOVER, Card(labels[0]), left[1], pids, int(left[3] or 0) << 20))
        else:
            found += [Finding(name, Card(label)) for label in labels for name in what.split(", ")]
    return found
