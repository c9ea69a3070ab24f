"""Keeps the garbage collector out of a start, where it finds nothing and takes a fifth of the time."""

import gc

_USUAL = gc.get_threshold()
_WHILE_STARTING = 200_000  # new objects between collections: more than all the imports make


def begin() -> None:
    gc.set_threshold(_WHILE_STARTING)


def end() -> None:
    """For a process that stays, and before exit. What was made so far is never walked again."""
    gc.freeze()
    gc.set_threshold(*_USUAL)
