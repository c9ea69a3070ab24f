"""One line on a terminal that says how far `qualify` has come."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import Collection, Sequence

from gpu_health.model.measurements import Stage
from gpu_health.text import duration, listed, printable
from gpu_health.threads import in_background

_BAR = 20
_STDERR = 2
_WIPE = "\r\033[K"


def describe(
    elapsed: float, seconds: float, stages: Collection[Stage], hottest: float | None, stopped: Sequence[str]
) -> str:
    """`stopped` names those whose test has ended early."""
    filled = min(_BAR, int(_BAR * elapsed / seconds))
    parts = (
        f"[{'#' * filled:-<{_BAR}}] {duration(int(elapsed))} of {duration(seconds)}",
        f"stopped: {listed(stopped)}" if stopped else "",
        ", ".join(f"{stage} on {count}" for stage, count in Counter(stages).items()),
        f"hottest {hottest:.0f} C" if hottest else "",
    )
    return "  ".join(filter(None, parts))


class ProgressLine:
    """It writes on a thread: a terminal that is held, as by Ctrl-S, must not keep us from giving way to a job."""

    def __init__(self) -> None:
        self._is_wanted = os.isatty(_STDERR) and os.environ.get("TERM") != "dumb"
        self._writing: asyncio.Future[None] | None = None
        self._shown = ""

    def show(self, text: str) -> None:
        if self._is_wanted and text != self._shown and not (self._writing and not self._writing.done()):
            self._shown, self._writing = text, in_background(lambda: _write(text))

    async def wipe(self) -> None:
        for _ in range(2):
            if self._writing:
                await asyncio.wait([self._writing], timeout=0.2)
            self.show("")


def _write(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal has gone
        width = os.get_terminal_size(_STDERR).columns or 80
        os.write(_STDERR, (_WIPE + printable(text, width - 1)).encode())
