"""Types for what the search of a job's log finds. None of them holds any of the log's text."""

from __future__ import annotations

from typing import Literal, NamedTuple

from gpu_health.doctor.known_errors import KnownError

# How a job ended, other than by a known error. "other_error" is an exception that `doctor` does not know.
# "outside_error" is such an exception that a file system, the network or a GPU may have caused. "crash" is a signal
# such as a segmentation fault. The order is the order in which they count as the reason for the end.
Ending = Literal[
    "node_failure", "host_memory", "other_error", "outside_error", "time_limit", "cancelled", "crash", "normal"
]

# What the program did with an error, as far as the error's own line shows:
# - "handled": it gave a warning, or said that it would try again.
# - "start_warning": PyTorch warned that CUDA could not start, and went on without CUDA.
# - "printed": the line does not say.
# - "raised": it printed an exception, which it may still have caught.
# - "fatal": the process died. PyTorch puts the rank before an exception only if nothing caught it.
Handling = Literal["handled", "start_warning", "printed", "raised", "fatal"]

# Progress is counted in tenths, because a line that may be anything counts a tenth as much as a training step.
STEP = 10
SURE_PROGRESS = 1000 * STEP  # A job that gets this far has outlived every earlier error, so no more is counted.


class Mark(NamedTuple):
    """A known error or an ending in a log."""

    what: KnownError | Ending
    handling: Handling
    progress: int  # the normal progress that the log shows before this mark


class SearchedLog(NamedTuple):
    """What one log shows."""

    marks: tuple[Mark, ...]  # in the log's order; only the latest of a great many
    progress: int  # the progress at the log's end
    errors: tuple[KnownError, ...]  # every known error in the log, in the order of their first lines
