"""The health check, which drains the node while it is unfit.

It resumes the node only when there is evidence that every cause of the drain is gone. Until then, the drain reason says
what the node is waiting for, or where its repair stands.
"""

from __future__ import annotations

import time

from gpu_health.slurm import drains, incidents, reporting, user_messages, way_back
from gpu_health.slurm.drain_reason import Note
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.node_state import SlurmNodeState
from gpu_health.slurm.repair import progress, steps
from gpu_health.status import findings, summary
from gpu_health.status.resume_rules import Drain

_LONGEST_JOB = 90 * 86400  # A job's record is deleted after this many seconds.
_TEST_STOP_TIMEOUT = 5.0
_SHARE_FOR_WAITING = 0.25  # the share of its time for which a health check waits for another


def run(hook: Hook) -> None:
    """Runs the health check once. It may drain the node, update the drain reason, repair the node, or resume it."""
    if not hook.settings.repair:
        _check(hook)
        return
    # A repair starts health checks of its own. Only one may run at a time, or it could act on a status from before a
    # step that the other has taken.
    with hook.records.lock("healthcheck", (hook.deadline - time.monotonic()) * _SHARE_FOR_WAITING) as has_lock:
        if has_lock:
            _check(hook)
        elif not (before := hook.node.read_state()).is_out_of_service and not incidents.is_resetting(hook):
            _check_node_in_service(hook, before)  # The other health check may hang, and a drain must not wait for it.
        else:
            hook.log.info("leaving the node to the health check that is still running")


def _check(hook: Hook) -> None:
    began = time.time()
    hook.records.forget_jobs(older_than=_LONGEST_JOB)
    before = hook.node.read_state()
    if "DRAIN" not in before.states and hook.records.required_test.end(time.monotonic() + _TEST_STOP_TIMEOUT):
        hook.log.warning("stopping the require-pass test, because someone has resumed the node")
    is_resetting = incidents.is_resetting(hook)
    incidents.catch_up(hook, before)
    if is_resetting:
        hook.log.info("waiting for the reset to end")
        reporting.note_waiting(hook, is_waiting=False, stage="resetting")
        return
    drains.forget_ended_drain(hook, before)
    if not drains.own_drain(hook, before):
        needs_repair = _check_node_in_service(hook, before)
        reporting.note_no_drain(hook, before, began)
        if not needs_repair:
            return
        before = hook.node.read_state()  # The repair does not wait for the next health check.
    if drain := drains.own_drain(hook, before):
        _check_drained_node(hook, before, drain)


def _check_node_in_service(hook: Hook, before: SlurmNodeState) -> bool:
    """Drains the node if it has faults. Returns whether one of those faults asks for a repair."""
    # While a job is ending, the site's own Epilog could mistake a probe for a process that the job left behind.
    status = hook.exporter.get_status(hook.deadline, probes="COMPLETING" not in before.states)
    if not (faults := hook.faults(status)):
        if status["fit"] is None:
            hook.log.info(summary.conclude(status, (), complete=True)[1])
        return False
    hook.note_fault()
    if why_not := hook.why_not_drain(status):
        hook.log.info(f"not draining, because {why_not}: {findings.describe(faults)}")
        return False
    drains.replace_findings(hook, before, faults, status)
    user_messages.about_failures(hook, status, faults)
    if hook.settings.dry_run and not before.is_out_of_service:
        progress.rehearse(hook, before, status, faults)
    return bool(progress.find_need(hook, status, faults))


def _check_drained_node(hook: Hook, before: SlurmNodeState, drain: Drain) -> None:
    """Resumes or repairs a node that the hooks drained, or updates its reason."""
    if not (hold := way_back.find_hold(hook, before, drain, steps.get_status(hook))):
        drains.resume(hook, before)
        reporting.note_waiting(hook, is_waiting=not before.runs_jobs)  # In a dry run, the node is still drained.
        return
    if before.runs_jobs:
        user_messages.about_failures(hook, hold.status, hold.faults)
    if repair := progress.advance(hook, before, drain, hold):
        reporting.note_waiting(hook, repair.needs_admin, repair.stage)
        if repair.stage == "checking" and (before.awaits_slurmd or not hold.status["ready"]):
            steps.check_again_soon(hook)
        return
    if not hold.keeps_reason:
        drains.replace_findings(hook, before, hold.found, hold.status, Note(hold.note))
    is_idle = not (before.runs_jobs or way_back.is_being_tested(hook, before))
    reporting.note_waiting(hook, is_waiting=hold.needs_admin or is_idle)
