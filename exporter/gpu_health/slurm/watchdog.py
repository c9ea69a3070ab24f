"""Ends a hook in time although one of its steps does not return.

A probe that can't be killed, or a daemon that stops in the middle of a request, keeps its caller for a few seconds past
any deadline. A short limit of Slurm leaves no room for that.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterator

_SOONEST = 0.001  # A time of 0 would switch the timer off.


@contextlib.contextmanager
def exiting_at(deadline: float, last_step: Callable[[], int]) -> Iterator[None]:
    """Ends this process if the `with` block is still running at the deadline. `last_step` returns the exit status."""

    def exit_now(*_: object) -> None:
        status = 0
        try:
            status = last_step()
        finally:
            os._exit(status)  # An exception would wait for the step that does not return.

    earlier = signal.signal(signal.SIGALRM, exit_now)
    if deadline < math.inf:
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), _SOONEST))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
