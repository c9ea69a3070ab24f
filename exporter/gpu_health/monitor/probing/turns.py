"""Orders the probes that callers wait for, so that a second try has the driver to itself.

The driver makes one context at a time. So a probe that timed out beside other probes may only have been waiting.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(eq=False)
class Turn:
    """One probe's place in the line. The probe keeps it until it has ended."""

    is_alone: bool = False


class Turns:
    """The line of probes. They run side by side, but none passes a probe that must run alone."""

    def __init__(self) -> None:
        self._line: list[Turn] = []

    @contextlib.contextmanager
    def join(self) -> Iterator[Turn]:
        self._line.append(turn := Turn())
        try:
            yield turn
        finally:
            self._line.remove(turn)

    def has_come(self, turn: Turn) -> bool:
        ahead = self._line[: self._line.index(turn)]
        return not (ahead if turn.is_alone else any(other.is_alone for other in ahead))

    @property
    def has_lone_probe(self) -> bool:
        """Says whether a probe runs alone, or waits to do so."""
        return any(turn.is_alone for turn in self._line)
