"""Says in words what a job's log shows besides its root cause. The words are true on any machine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpu_health.common.text import listed
from gpu_health.doctor.known_errors import KnownError
from gpu_health.doctor.log_marks import Ending
from gpu_health.doctor.log_ranking import ReportedErrors
from gpu_health.doctor.start_rules import ASK_ABOUT_A_JOB
from gpu_health.model.verdicts import Step

ASK_FOR_MORE_TIME = Step("If the job was still making progress, ask for more time, or go on from a checkpoint")


class _Words(NamedTuple):
    sentence: str
    step: Step | None = None


_ENDINGS: dict[Ending, _Words] = {
    "node_failure": _Words("The log says that Slurm ended the job because a node failed.", ASK_ABOUT_A_JOB),
    "host_memory": _Words(
        "The log says that a process was killed for using too much of the node's main memory.",
        Step("Ask the scheduler for more main memory, or use less of it"),
    ),
    "other_error": _Words(
        "The program ended with an exception that doctor does not know.",
        Step("Read the first traceback of the failure at the log's end"),
    ),
    "outside_error": _Words(
        "The program ended with an exception that a file system, the network or a GPU may have caused.",
        Step("Read the first traceback of the failure at the log's end. If the program is not at fault, run it again"),
    ),
    "time_limit": _Words("The log says that the job reached its time limit.", ASK_FOR_MORE_TIME),
    "cancelled": _Words("The log says that the job was cancelled."),
    "crash": _Words("The log says that a process crashed or was killed.", Step("Read the log's last lines")),
    "normal": _Words("The log shows a normal end."),
}


def _names(errors: Iterable[KnownError]) -> str:
    return listed(repr(error.name) for error in errors)


def _survived_hardware(reported: ReportedErrors) -> list[KnownError]:
    return [error for error in reported.survived if error.blame == "hardware"]


def without_a_cause(reported: ReportedErrors) -> str:
    """Says what the text shows, when none of its known errors can have ended the job."""
    if (of_hardware := _survived_hardware(reported)) and not reported.ending:
        found = f"The log does not show how the job ended. It went on after {_names(of_hardware)}, a hardware fault."
    elif reported.all_errors:
        found = "No CUDA error that doctor knows ended the job."
    else:
        found = "The text that you gave has no CUDA error that doctor knows."
    return f"{found} {_ENDINGS[reported.ending].sentence}" if reported.ending else found


def step_for_the_ending(reported: ReportedErrors) -> Step | None:
    """Returns what to do about a job that no known error ended, if the log shows that."""
    if reported.ending:
        return _ENDINGS[reported.ending].step
    return Step("Tell your admin on which node the job ran, and when") if _survived_hardware(reported) else None


def remarks(reported: ReportedErrors) -> Iterator[str]:
    """Yields what was not read, and the errors that are not the root cause."""
    yield from reported.gaps
    if reported.handled:
        yield f"The program only warned about {_names(reported.handled)}, but the text shows no other failure."
    if later := reported.errors[1:]:
        yield f"The log also has these errors, probably caused by '{reported.errors[0].name}': {_names(later)}."
    if reported.effects:
        yield f"Other ranks got these errors when the job ended, so they are not the cause: {_names(reported.effects)}."
    if reported.survived:
        yield f"The job went on after these errors, so they did not end it: {_names(reported.survived)}."
    if of_hardware := _survived_hardware(reported):
        yield f"Only the hardware gives {_names(of_hardware)}, so tell your admin about that all the same."
