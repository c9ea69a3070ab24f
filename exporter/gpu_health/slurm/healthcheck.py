"""The health check, which drains the node while a GPU is unusable.

It resumes the node only when there is evidence that every cause of the drain is gone.
"""

from __future__ import annotations

import time

from gpu_health.client.control import ProbeAnswer
from gpu_health.common.errors import CannotTell
from gpu_health.model.status import Status
from gpu_health.slurm import leftovers, required_pass
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.node import SlurmNodeState
from gpu_health.slurm.slurm_conf import count_gpus
from gpu_health.status import findings, resume_rules, summary
from gpu_health.status.devices import Device
from gpu_health.status.findings import Finding
from gpu_health.status.resume_rules import Drain

_LONGEST_JOB = 90 * 86400  # A job's record is deleted after this many seconds.
_TEST_STOP_TIMEOUT = 5.0


def run(hook: Hook) -> None:
    """Runs the health check once. It may drain the node, update the drain reason, or resume the node."""
    settings, deadline = hook.settings, hook.started + hook.settings.check_timeout
    hook.records.forget_jobs(older_than=_LONGEST_JOB)
    before = hook.node.read_state()
    drain = hook.drain_by_hooks(before)
    if "DRAIN" not in before.states and hook.records.required_test.end(time.monotonic() + _TEST_STOP_TIMEOUT):
        hook.log.warning("stopping the require-pass test, because someone has resumed the node")
    # While a job is ending, the site's own Epilog could mistake a probe for a process that the job left behind.
    may_probe = "COMPLETING" not in before.states
    status = hook.exporter.get_status(deadline, probes=may_probe and not drain)
    probed, has_jobs = ProbeAnswer(status, {}), True
    is_being_tested = bool(drain) and _is_being_tested(hook, before)
    may_probe &= not is_being_tested  # A probe that reserves the GPUs would stop the test.
    if drain and may_probe and before.may_resume and not hook.why_not_drain(status, apply_boot_grace=False):
        # Probe even if the status shows a fault. Routine probes skip a GPU in exclusive mode, so only this probe can
        # clear the fault that a failed probe has left on such a GPU.
        probed, has_jobs = _probe(hook, drain, status, deadline)
    status = probed.status
    remaining = [finding for finding in drain.findings if _remains(finding, status)] if drain else []

    if faults := findings.faults(status, settings.fail_on):
        hook.note_fault()
        if why_not := hook.why_not_drain(status):
            hook.log.info(f"not draining, because {why_not}: {findings.describe(faults)}")
        else:
            hook.replace_findings(before, [*faults, *remaining], status)
    elif status["fit"] is None:
        hook.log.info(summary.conclude(status, (), complete=True)[1])
    elif is_being_tested:
        hook.log.info("not resuming while the GPUs are being tested")
    elif remaining:
        hook.log.info(f"not resuming until these problems are known to be gone: {findings.describe(remaining)}")
    elif drain and settings.resume and before.may_resume:
        _resume_if_allowed(hook, before, drain, probed, has_jobs)


def _is_being_tested(hook: Hook, node_state: SlurmNodeState) -> bool:
    """Says whether the required test, or a `qualify` that an admin started, is testing the GPUs.

    While the node runs jobs, a `qualify` is assumed to belong to one of the jobs, and does not count.
    """
    test = hook.records.required_test.last()
    return bool(test and test.is_running) or (not node_state.runs_jobs and hook.exporter.is_qualifying())


def _probe(hook: Hook, drain: Drain, status: Status, deadline: float) -> tuple[ProbeAnswer, bool]:
    """Probes the GPUs that caused the drain or that have a fault now.

    Returns the answer, and whether the node may have a job. The GPUs are reserved for the probe only if the node has no
    job.
    """
    faulty = [finding.card.find(status["gpus"]) for finding in findings.faults(status, ()) if finding.card]
    suspects = resume_rules.to_probe(drain, status["gpus"])
    names = [Device(gpu).name for gpu in status["gpus"] if gpu in suspects or gpu in faulty]
    with hook.records.lock("probe", timeout=0) as has_lock:
        node_state = hook.node.read_state()
        has_jobs = (
            not node_state.is_drained_by_hooks
            or node_state.runs_jobs
            or "COMPLETING" in node_state.states
            or bool(hook.node.jobs_with_steps())
        )
        if names and has_lock:
            try:
                return hook.exporter.probe(names, "none" if has_jobs else "reserved", deadline), has_jobs
            except CannotTell as error:
                hook.log.warning(f"the GPUs were not probed: {error}")
    return ProbeAnswer(status, {}), has_jobs


def _remains(finding: Finding, status: Status) -> bool:
    """Says whether the finding is about a process or memory that is still on the GPU.

    A job may have left the process or memory behind, or a Prolog may have found the GPU occupied. Neither makes the GPU
    unavailable, so the status does not list them as faults.
    """
    gpu = finding.card and finding.card.find(status["gpus"])
    conditions = [condition for part in Device(gpu).parts for condition in part.status["conditions"]] if gpu else []
    is_held = any(condition["reason"] == finding.what and condition["effect"] == "busy" for condition in conditions)
    return is_held or leftovers.remains(finding, status["gpus"])


def _resume_if_allowed(hook: Hook, before: SlurmNodeState, drain: Drain, probed: ProbeAnswer, has_jobs: bool) -> None:
    """Resumes the node if nothing prevents that. Otherwise it logs why the node stays drained.

    If the node waits for an admin or for the required test, the drain reason says so too.
    """
    obstacle = resume_rules.obstacle(drain, probed.status, probed.outcomes, count_gpus(before.resources), has_jobs)
    if probed.held_by:
        hook.log.warning(f"not resuming: a probe is stuck in the driver: pid {', '.join(map(str, probed.held_by))}")
    elif obstacle:
        hook.log.info(f"not resuming: {obstacle.text}")
        if obstacle.needs_admin:
            hook.replace_findings(before, drain.current, probed.status, obstacle.text)
    elif note := required_pass.reason_to_stay_drained(hook, drain, probed.status["gpus"], has_jobs):
        hook.log.info(f"not resuming: {note}")
        hook.replace_findings(before, drain.current, probed.status, note)
    else:
        hook.resume(before)
