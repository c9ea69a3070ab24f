"""Delays garbage collection until start-up ends. Until then it would free nothing, and take a fifth of the time."""

import gc

_NORMAL_THRESHOLDS = gc.get_threshold()
_START_UP_THRESHOLD = 200_000  # the new objects between collections, which is more than all the imports create


def begin() -> None:
    gc.set_threshold(_START_UP_THRESHOLD)


def end() -> None:
    """Restores normal garbage collection, and excludes all existing objects from it.

    Call this when a long-running process has started, and before any process exits.
    """
    gc.freeze()
    gc.set_threshold(*_NORMAL_THRESHOLDS)
