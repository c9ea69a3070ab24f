"""Drains the node if a job has left something on a GPU, or left a GPU unusable. It kills nothing.

Notes in a job's AdminComment that a GPU failed under it, where sacct shows it to the job's owner.
"""

from __future__ import annotations

import functools
import re
import time

from gpu_health.common.errors import CannotTell, UserError
from gpu_health.history.query import Query
from gpu_health.model.history import HistoryEvent
from gpu_health.model.status import gpu_label
from gpu_health.slurm import leftovers
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.job import Job
from gpu_health.status import findings
from gpu_health.status.devices import named
from gpu_health.status.findings import Card

_ASKING = 5.0
_LONGEST_JOB = 30 * 86400  # for a Slurm that doesn't say when the job began: its ids come round again


def note(hook: Hook, job: Job) -> None:
    """Whatever goes wrong is only logged: a drain matters more."""
    since = job.started or time.time() - _LONGEST_JOB
    try:
        for name in filter(None, (job.id, job.sluid)):
            history = hook.exporter.history(Query(job=name, since=since, limit=1), time.monotonic() + _ASKING)
            if history["finding"] == "hardware" and history["evidence"]:
                comment = text(history["evidence"], hook.node.name)
                hook.log.info(f"for job {job.id}'s AdminComment: {comment}")
                hook.node.add_admin_comment(job.id, comment)
                return
    except UserError as error:
        hook.log.warning(f"job {job.id}'s AdminComment is left as it is: {error}")


def text(evidence: HistoryEvent, node: str) -> str:
    """In lower case, as sacctmgr would make it, and with no comma or bar, which part notes and sacct's columns."""
    gpu = gpu_label(evidence)
    cause = f"Xid {evidence['xid']}" if evidence["xid"] else evidence["reason"]
    what = "a GPU" if gpu == "" else f"GPU {gpu}"
    return re.sub(r"[^\w :().-]", "", f"gpu-health: {what} of {node} failed under this job ({cause})").lower()


_LOOKS = 30  # at most, in a wait


def run(hook: Hook, job: Job) -> None:
    try:
        _look_after(hook, job)
    finally:  # last, so that the daemon has had time to hear of the fault
        if hook.settings.admin_comment:
            note(hook, job)


def _look_after(hook: Hook, job: Job) -> None:
    """Looks until the GPUs are clean or the wait is over: a poll may be old, and freeing takes time."""
    settings = hook.settings
    wait_until = time.monotonic() + settings.leftover_wait
    if start := hook.records.take_job(job.id):
        status, allotment = hook.exporter.look(time.monotonic() + settings.check_timeout), start.allotment
    else:
        status, allotment = hook.look_for(job, time.monotonic() + settings.check_timeout)
    baseline = start.baseline if start else leftovers.Baseline()
    is_alone = functools.cache(lambda: _is_alone(hook, job))  # Slurm is asked only when that matters
    sizes: list[dict[Card | None, int]] = []
    is_last = not settings.leftover_wait

    while True:
        if hook.why_not_drain(status):
            return
        own = named(status["gpus"], allotment.names)
        left = leftovers.find(job, status["gpus"], own, baseline, is_alone) if settings.leftover_wait else []
        sizes.append({finding.card: finding.size for finding in left})
        if is_last or not left:
            break
        time.sleep(settings.leftover_wait / _LOOKS)
        if is_last := time.monotonic() >= wait_until:
            is_alone.cache_clear()  # a job may have come meanwhile
        status = hook.exporter.look(time.monotonic() + settings.check_timeout)

    stuck = [finding for finding in left if not leftovers.is_being_freed([look.get(finding.card, 0) for look in sizes])]
    if found := [*findings.faults(status, settings.fail_on), *stuck]:
        hook.add_findings(found, status)


def _is_alone(hook: Hook, job: Job) -> bool:
    try:
        return not hook.node.standing().runs_jobs and hook.node.jobs_with_steps() <= {job.id}
    except CannotTell as error:
        hook.log.warning(f"assuming that other jobs run here: {error}")
        return False
