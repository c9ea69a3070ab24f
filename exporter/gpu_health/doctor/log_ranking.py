"""Decides which errors in a job's logs the job outlived, and which of the others is the likeliest root cause."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, get_args

from gpu_health.doctor import known_errors
from gpu_health.doctor.known_errors import KnownError
from gpu_health.doctor.log_marks import STEP, SURE_PROGRESS, Ending, Handling, Mark, SearchedLog
from gpu_health.model.policy import Policy

LITTLE_PROGRESS, SOME_PROGRESS, MUCH_PROGRESS = 3 * STEP, 10 * STEP, 200 * STEP


class ReportedErrors(NamedTuple):
    """The known errors that were found in the text and the logs that the user gave."""

    errors: tuple[KnownError, ...]  # the errors that may have ended the job, likeliest root cause first
    gaps: tuple[str, ...] = ()  # sentences that say which parts of a log were not read
    survived: tuple[KnownError, ...] = ()  # the errors that the job outlived
    effects: tuple[KnownError, ...] = ()  # the errors that other ranks got because of `ending`
    ending: Ending | None = None  # what else the log shows about the job's end
    # The errors among `errors` that the program handled. They are there only because nothing else ended the job.
    handled: tuple[KnownError, ...] = ()

    @property
    def all_errors(self) -> tuple[KnownError, ...]:
        return (*self.errors, *self.effects, *self.survived)


class _Proof(NamedTuple):
    """How much progress after an error proves that the job outlived it."""

    before_a_new_failure: int  # if a failure follows that the error can't have caused
    before_the_time_limit: int
    before_any_mark: int
    before_the_end: int


# Progress can follow a fatal error too: other ranks go on for a while, and a dying process writes out its buffer.
_PROOFS: dict[Handling, _Proof] = {
    "handled": _Proof(LITTLE_PROGRESS, LITTLE_PROGRESS, LITTLE_PROGRESS, LITTLE_PROGRESS),
    "start_warning": _Proof(LITTLE_PROGRESS, LITTLE_PROGRESS, LITTLE_PROGRESS, LITTLE_PROGRESS),
    "printed": _Proof(LITTLE_PROGRESS, SOME_PROGRESS, SOME_PROGRESS, MUCH_PROGRESS),
    "raised": _Proof(SOME_PROGRESS, SOME_PROGRESS, MUCH_PROGRESS, MUCH_PROGRESS),
    "fatal": _Proof(SOME_PROGRESS, SURE_PROGRESS, SURE_PROGRESS, SURE_PROGRESS),
}
_FOR_HARDWARE = _Proof(MUCH_PROGRESS, SURE_PROGRESS, SURE_PROGRESS, SURE_PROGRESS)
_FOR_HANDLED_HARDWARE = _Proof(SOME_PROGRESS, SOME_PROGRESS, SOME_PROGRESS, MUCH_PROGRESS)
_HANDLED: tuple[Handling, ...] = ("handled", "start_warning")
# These endings hit one rank first, and the other ranks then fail too. The order of their lines shows nothing.
_ENDS_ONE_RANK: tuple[Ending, ...] = ("node_failure", "host_memory", "other_error")


def _is_hardware(what: KnownError | Ending) -> bool:
    return isinstance(what, KnownError) and what.blame == "hardware"


def _is_a_new_failure(mark: Mark) -> bool:
    """Says whether the mark is a failure that an earlier error can't have caused."""
    if not isinstance(mark.what, KnownError):
        return mark.what in ("other_error", "outside_error")
    may_follow = mark.what.secondary or (mark.what.blame == "either" and mark.what.after_xid)
    return not may_follow and mark.handling not in _HANDLED


def _final_marks(log: SearchedLog) -> list[Mark]:
    """Returns the marks that too little progress follows to show that the job went on."""
    final: list[Mark] = []
    at_new_failure = at_time_limit = at_any_mark = 0
    for mark in reversed(log.marks):
        proof = _PROOFS["handled" if mark.what == "normal" else mark.handling]
        if _is_hardware(mark.what):
            proof = _FOR_HANDLED_HARDWARE if mark.handling in _HANDLED else _FOR_HARDWARE
        reached = (at_new_failure, at_time_limit, at_any_mark, log.progress)
        if all(progress - mark.progress < needed for progress, needed in zip(reached, proof, strict=True)):
            final.append(mark)
        at_time_limit = max(at_time_limit, mark.progress if mark.what == "time_limit" else 0)
        at_any_mark = max(at_any_mark, mark.progress)
        at_new_failure = max(at_new_failure, mark.progress if _is_a_new_failure(mark) else 0)
    return final[::-1]


def of_log(log: SearchedLog, gaps: tuple[str, ...] = ()) -> ReportedErrors:
    """Ranks the errors of one log."""
    final = _final_marks(log)
    # A warning that CUDA could not start is the cause if the program then failed for lack of a device.
    lacks_a_device = any(
        isinstance(mark.what, KnownError)
        and "no_visible_devices" in mark.what.reasons
        and mark.handling not in _HANDLED
        for mark in final
    )
    endings: list[Ending] = []
    errors, handled, effects = [], [], []
    for what, handling, _ in final:
        if not isinstance(what, KnownError):
            endings.append(what)
        elif what.from_another_rank and set(endings) - {"normal", "outside_error"}:
            effects.append(what)
        elif handling in _HANDLED and not (_is_hardware(what) or (handling == "start_warning" and lacks_a_device)):
            handled.append(what)
        else:
            errors.append(what)
    only_handled = _without(handled, errors)
    ending = _first_ending(endings)
    return combined([ReportedErrors((*errors, *only_handled), gaps, log.errors, tuple(effects), ending, only_handled)])


def combined(reports: Iterable[ReportedErrors]) -> ReportedErrors:
    """Ranks the errors from several texts and logs of one job, such as its two streams or one log for each rank."""
    reports = list(reports)
    ending = _first_ending(report.ending for report in reports)
    errors = _ranked([_without(report.errors, report.handled) for report in reports])
    effects = [error for report in reports for error in report.effects]
    if ending in _ENDS_ONE_RANK:
        effects += [error for error in errors if error.from_another_rank]
        errors = _without(errors, effects)
    handled = () if errors or ending else _ranked([report.handled for report in reports])
    errors = errors or handled
    return ReportedErrors(
        errors,
        tuple(gap for report in reports for gap in report.gaps),
        _without((error for report in reports for error in report.all_errors), (*errors, *effects)),
        _without(effects, errors),
        ending,
        handled,
    )


def at_site(reported: ReportedErrors, policy: Policy) -> ReportedErrors:
    """Explains the errors by the site's settings, which can change who is to blame for an Xid, and so the ranking."""
    errors = [known_errors.explained(error, policy) for error in reported.errors]
    return reported._replace(errors=tuple(sorted(errors, key=_tier)))


def _first_ending(endings: Iterable[Ending | None]) -> Ending | None:
    return min((ending for ending in endings if ending), key=get_args(Ending).index, default=None)


def _without(errors: Iterable[KnownError], left_out: Iterable[KnownError]) -> tuple[KnownError, ...]:
    """Returns the errors in their order, without repeats and without those that are left out."""
    unwanted = set(left_out)
    return tuple(error for error in dict.fromkeys(errors) if error not in unwanted)


def _tier(error: KnownError) -> tuple[bool, ...]:
    """Hardware comes first, then the other causes, and then the errors that follow others.

    Among those, an error from CUDA itself says more than one from a library, which has no code.
    """
    return (error.blame != "hardware", error.secondary, error.from_another_rank, not error.codes and error.secondary)


def _ranked(logs: Sequence[Sequence[KnownError]]) -> tuple[KnownError, ...]:
    """Sorts by tier, and within a tier by the order in each log.

    The order between two logs is unknown. There, an error with one known cause comes before one with many.
    """
    keyed = []
    for errors in logs:
        in_order = sorted(errors, key=_tier)
        tiers = list(map(_tier, in_order))
        for place, (tier, error) in enumerate(zip(tiers, in_order, strict=True)):
            keyed.append(((tier, place - tiers.index(tier), error.blame == "either"), error))
    return _without((error for _, error in sorted(keyed, key=lambda pair: pair[0])), ())
