"""The Epilog, which drains the node if a job has left a process or memory on a GPU, or has left a GPU unusable.

The Epilog kills no process. If a GPU failed during the job, the Epilog can also say so in the job's AdminComment, which
the job's owner can read with sacct.
"""

from __future__ import annotations

import functools
import re
import time

from gpu_health.common.errors import CannotTell, UserError
from gpu_health.history.entries import KINDS_FOR_JOBS
from gpu_health.history.query import Query
from gpu_health.model.history import HistoryEvent
from gpu_health.model.status import gpu_label
from gpu_health.slurm import drains, leftovers, notices
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.job import Job
from gpu_health.status.devices import named
from gpu_health.status.findings import Card

_HISTORY_TIMEOUT = 5.0
# How far back to search the history if Slurm gives no start time. Slurm reuses job ids, so a limit is needed.
_LONGEST_JOB = 30 * 86400
_MAX_CHECKS = 30  # the most status checks during `leftover-wait`
_TIME_FOR_LAST_CHECK = 1.0


def _within(hook: Hook, seconds: float) -> float:
    """Returns the deadline for a step that may take this long, if Slurm's limit allows that."""
    return min(time.monotonic() + seconds, hook.deadline)


def _comment_on_failure(hook: Hook, job: Job) -> None:
    """Adds a note to the job's AdminComment if the history shows that a GPU failed during the job.

    An error is only logged, because draining the node matters more than the note.
    """
    since = job.started or time.time() - _LONGEST_JOB
    try:
        query = Query(job=job.id, sluid=job.sluid, since=since, limit=1)
        history = hook.exporter.history(query, _within(hook, _HISTORY_TIMEOUT))
        evidence = history["evidence"]
        # The entries that are only for jobs tell of a fault that was there before the job.
        if evidence and history["finding"] == "hardware" and evidence["kind"] not in KINDS_FOR_JOBS:
            comment = _comment_text(evidence, hook.node.name)
            if hook.settings.dry_run:
                hook.log.warning(f"dry run: would add to the AdminComment of job {job.id}: {comment}")
            else:
                hook.log.info(f"adding to the AdminComment of job {job.id}: {comment}")
                hook.node.add_admin_comment(job.id, comment)
    except UserError as error:
        hook.log.warning(f"the AdminComment of job {job.id} was not changed: {error}")


def _comment_text(evidence: HistoryEvent, node: str) -> str:
    """Returns the note for a job's AdminComment.

    sacctmgr stores comments in lower case, so the note is in lower case from the start. The note has no comma and no
    "|", because commas separate notes and "|" separates the columns of sacct.
    """
    gpu = gpu_label(evidence)
    cause = f"Xid {evidence['xid']}" if evidence["xid"] else evidence["reason"]
    what = "a GPU" if gpu == "" else f"GPU {gpu}"
    return re.sub(r"[^\w :().-]", "", f"gpu-health: {what} of {node} failed under this job ({cause})").lower()


def run(hook: Hook, job: Job) -> None:
    """Runs the Epilog for a job that has ended."""
    notices.job_has_ended(hook, job)
    try:
        _drain_if_needed(hook, job)
    finally:  # The note comes last, so that the daemon has had time to notice the fault.
        if hook.settings.admin_comment:
            _comment_on_failure(hook, job)


def _drain_if_needed(hook: Hook, job: Job) -> None:
    """Drains the node if a GPU has a fault, or if the job's processes or memory stay on a GPU.

    The status is checked again until nothing is left or `leftover-wait` has passed, because the daemon's last poll may
    be old and the driver needs time to free memory.
    """
    settings = hook.settings
    status = hook.exporter.get_status(_within(hook, settings.check_timeout))
    start = hook.records.take_job(job.id)
    job_gpus = start.allotment if start else hook.find_gpus(job, status, _within(hook, settings.check_timeout))
    wait = _leftover_wait(hook)
    wait_until = time.monotonic() + wait
    baseline = start.baseline if start else leftovers.Baseline()
    is_alone = functools.cache(lambda: _is_alone(hook, job))  # Slurm is asked only if the answer is needed.
    sizes: list[dict[Card | None, int]] = []
    is_last_check = not wait

    while True:
        if hook.why_not_drain(status):
            return
        job_devices = named(status["gpus"], job_gpus.names)
        left = leftovers.find(job, status["gpus"], job_devices, baseline, is_alone) if wait else []
        sizes.append({finding.card: finding.size for finding in left})
        if is_last_check or not left:
            break
        time.sleep(max(0, min(wait / _MAX_CHECKS, wait_until - time.monotonic())))
        if is_last_check := time.monotonic() >= wait_until:
            is_alone.cache_clear()  # Another job may have started during the wait.
        latest = hook.exporter.get_status(_within(hook, settings.check_timeout))
        # Slurm's limit may have cut a check without the daemon short, even one that began before the wait was over.
        if time.monotonic() >= wait_until and not latest["ready"]:
            break
        status = latest

    stuck = [finding for finding in left if not leftovers.is_being_freed([each.get(finding.card, 0) for each in sizes])]
    if found := [*hook.faults(status), *stuck]:
        drains.add_findings(hook, found, status)


def _leftover_wait(hook: Hook) -> float:
    """Returns for how many seconds to watch a leftover, or 0 if the Epilog must not look for leftovers."""
    allowed = hook.deadline - time.monotonic() - _TIME_FOR_LAST_CHECK
    if allowed >= hook.settings.leftover_wait:
        return hook.settings.leftover_wait
    # In a shorter time the daemon may not poll again, and would still show a process that has ended.
    if allowed > hook.exporter.settings.poll_interval + _TIME_FOR_LAST_CHECK:
        return allowed
    hook.log.info("not looking for what the job has left behind, because Slurm gives the Epilog too little time")
    return 0


def _is_alone(hook: Hook, job: Job) -> bool:
    """Says whether no other job is on the node. The answer is False if Slurm does not answer."""
    try:
        node_state = hook.node.read_state()
        return not node_state.runs_jobs and hook.node.jobs(node_state) <= {job.id}
    except CannotTell as error:
        hook.log.warning(f"assuming that other jobs run on this node, because Slurm could not be asked: {error}")
        return False
