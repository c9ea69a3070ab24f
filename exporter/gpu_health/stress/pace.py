"""How long a pass goes on, and its signs of life."""

import time
from collections.abc import Callable

_REPORT_EVERY = 0.2


class Pace:
    def __init__(self, seconds: float, report: Callable[[float], None]) -> None:
        self._seconds, self._report = seconds, report
        self._began = self._reported = time.monotonic()

    @property
    def is_over(self) -> bool:
        return time.monotonic() - self._began >= self._seconds

    def tick(self) -> None:
        """To be called whenever the GPU has answered. The parent takes silence for a hang."""
        now = time.monotonic()
        if now - self._reported >= _REPORT_EVERY:
            self._reported = now
            self._report(min(1.0, (now - self._began) / self._seconds) if self._seconds > 0 else 1.0)
