"""Chooses, from Slurm's records, the runs of a job that need an explanation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from gpu_health.doctor.job.model import JobRecord, Run

MAX_TASKS = 10  # the most failed tasks of an array that are examined
# The database gives these states to a run after which the job was requeued. Any other state before a later record shows
# an older job that had the same id.
_STATES_BEFORE_A_REQUEUE = ("REQUEUED", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL")


def lacks_something(current: Sequence[JobRecord], asked: str) -> bool:
    """Says whether the database may know more than the controller, whose records these are."""
    # The controller forgets each task of an array by itself, and lists only some of the nodes of a job that is ending.
    return not current or any(
        record.array_id == asked or record.state == "COMPLETING" or (record.restarts and not record.has_died)
        for record in current
    )


def of_records(current: Sequence[JobRecord], stored: Sequence[JobRecord]) -> list[Run]:
    """Returns one run for each job or task. `current` comes from the controller, and `stored` from the database."""
    by_raw_id: dict[str, list[JobRecord]] = {record.raw_id: [] for record in (*current, *stored)}
    for record in sorted(stored, key=lambda record: record.start or math.inf):
        by_raw_id[record.raw_id].append(record)
    in_the_controller = {record.raw_id: record for record in current}
    runs: dict[str, Run] = {}
    for raw_id, records in sorted(by_raw_id.items(), key=lambda pair: (len(pair[0]), pair[0])):
        part, requeued_as = _part_to_explain(in_the_controller.get(raw_id), records)
        earlier = runs.get(part.id, Run(()))
        runs[part.id] = Run((*earlier.parts, part), earlier.requeued_as or requeued_as)
    return list(runs.values())


def _part_to_explain(current: JobRecord | None, stored: Sequence[JobRecord]) -> tuple[JobRecord, JobRecord | None]:
    """Returns the record of the last run that died, or else the latest record.

    The second value is the latest record, if the job was requeued after that run.
    """
    latest = current or stored[-1]
    if latest.state == "COMPLETING" and stored and stored[-1].start == latest.start and stored[-1].has_ended:
        latest = replace(stored[-1], log_patterns=latest.log_patterns, sluid=latest.sluid)
    if latest.has_died and not (latest.state == "COMPLETING" and latest.restarts and not latest.start):
        return latest, None
    before = [record for record in stored if record.has_ended and record.start != latest.start]
    if before and before[-1].state in _STATES_BEFORE_A_REQUEUE:
        return replace(before[-1], log_patterns=latest.log_patterns), latest
    if latest.restarts:
        unknown = replace(latest, state="REQUEUED", node_list="", sluid="", start=None, exit_status=0, signal=0)
        return replace(unknown, end=None), latest
    return latest, None


def to_examine(runs: Sequence[Run]) -> list[Run]:
    """Returns the runs that died, the earliest first. If none died, returns one run that has started, if any has."""
    died = sorted((run for run in runs if run.main.has_died), key=lambda run: (not _has_run(run), run.main.end or 0))
    return died[:MAX_TASKS] or [max(runs, key=_has_run)]


def _has_run(run: Run) -> bool:
    return bool(run.main.node_list or run.requeued_as)
