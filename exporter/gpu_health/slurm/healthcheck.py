"""The health check, which drains the node while it is unfit.

It resumes the node only when there is evidence that every cause of the drain is gone. Until then, the drain reason says
what the node is waiting for.
"""

from __future__ import annotations

import time

from gpu_health.client.control import ProbeAnswer
from gpu_health.common.errors import CannotTell
from gpu_health.model.status import Status
from gpu_health.slurm import drains, leftovers, reporting, required_pass
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.node_state import SlurmNodeState
from gpu_health.slurm.slurm_conf import count_gpus
from gpu_health.status import findings, resume_rules, summary
from gpu_health.status.devices import Device
from gpu_health.status.findings import Finding
from gpu_health.status.resume_rules import Drain, ResumeObstacle

_LONGEST_JOB = 90 * 86400  # A job's record is deleted after this many seconds.
_TEST_STOP_TIMEOUT = 5.0


def run(hook: Hook) -> None:
    """Runs the health check once. It may drain the node, update the drain reason, or resume the node."""
    began = time.time()
    hook.records.forget_jobs(older_than=_LONGEST_JOB)
    before = hook.node.read_state()
    if "DRAIN" not in before.states and hook.records.required_test.end(time.monotonic() + _TEST_STOP_TIMEOUT):
        hook.log.warning("stopping the require-pass test, because someone has resumed the node")
    drains.forget_ended_drain(hook, before)
    if drain := drains.own_drain(hook, before):
        needs_admin = _check_drained_node(hook, before, drain)
        is_idle = not (before.runs_jobs or _is_being_tested(hook, before))
        reporting.note_waiting(hook, is_waiting=needs_admin or is_idle)
    else:
        # While a job is ending, the site's own Epilog could mistake a probe for a process that the job left behind.
        status = hook.exporter.get_status(hook.deadline, probes="COMPLETING" not in before.states)
        if not _drain_for_faults(hook, before, status, []) and status["fit"] is None:
            hook.log.info(summary.conclude(status, (), complete=True)[1])
        reporting.note_no_drain(hook, before, began)


def _drain_for_faults(hook: Hook, before: SlurmNodeState, status: Status, remaining: list[Finding]) -> bool:
    """Drains the node if it has faults, and returns whether it has any."""
    if not (faults := hook.faults(status)):
        return False
    hook.note_fault()
    if why_not := hook.why_not_drain(status):
        hook.log.info(f"not draining, because {why_not}: {findings.describe(faults)}")
    else:
        drains.replace_findings(hook, before, [*faults, *remaining], status)
    return True


def _check_drained_node(hook: Hook, before: SlurmNodeState, drain: Drain) -> bool:
    """Resumes a node that the hooks drained, or updates its reason. Returns whether an admin must act in any case."""
    in_slurm = before.why_not_resume(reporting.has_booted_anew(hook, before))
    status = hook.exporter.get_status(hook.deadline)
    probed, has_jobs = ProbeAnswer(status, {}), True
    # A probe that reserves the GPUs would stop a test. And while a job is ending, the site's own Epilog could mistake a
    # probe for a process that the job left behind.
    is_being_tested = _is_being_tested(hook, before)
    why_no_probe = hook.why_not_drain(status, apply_boot_grace=False) or (
        "a job is still ending" if "COMPLETING" in before.states else ""
    )
    if not (in_slurm or why_no_probe or is_being_tested):
        # Probe even if the status shows a fault. Routine probes skip a GPU in exclusive mode, so only this probe can
        # clear the fault that a failed probe has left on such a GPU.
        probed, has_jobs = _probe(hook, drain, status)
    status = probed.status
    remaining = [finding for finding in drain.findings if _remains(finding, status)]

    if hook.misses_gpus(status) and (gone := resume_rules.absent(drain, status["gpus"], count_gpus(before.resources))):
        hook.note_fault()
        drains.replace_findings(hook, before, [*hook.faults(status), *remaining], status, gone.text)
        return True
    if _drain_for_faults(hook, before, status, remaining):
        return bool(remaining)
    if remaining:
        hook.log.info(f"not resuming until these problems are known to be gone: {findings.describe(remaining)}")
        drains.replace_findings(hook, before, remaining, status)
        return True
    # A new note would change the time of the reason, which may be the only evidence of the node's new boot.
    if before.awaits_slurmd and "DOWN" in before.states:
        hook.log.info("not resuming until slurmd has registered with the controller")
        return False
    if is_being_tested and not in_slurm:
        obstacle: ResumeObstacle | None = ResumeObstacle(required_pass.running_note(hook), needs_admin=False)
    elif in_slurm or why_no_probe:
        obstacle = ResumeObstacle(in_slurm or why_no_probe, needs_admin=False)
    else:
        obstacle = _obstacle(hook, before, drain, probed, has_jobs)
    if not obstacle:
        drains.resume(hook, before)
        return False
    hook.log.info(f"not resuming: {obstacle.text}")
    drains.replace_findings(hook, before, drain.current, status, obstacle.text)
    return obstacle.needs_admin


def _obstacle(
    hook: Hook, before: SlurmNodeState, drain: Drain, probed: ProbeAnswer, has_jobs: bool
) -> ResumeObstacle | None:
    """Returns what keeps a node without faults drained, or None. Starts the required test when it is due."""
    status = probed.status
    if probed.held_by:
        return ResumeObstacle(f"a probe is stuck in the driver (pid {probed.held_by[0]}), so the node needs a reboot")
    if status["fit"] is None:
        return ResumeObstacle("the exporter can't tell whether the GPUs work", needs_admin=False)
    if obstacle := resume_rules.obstacle(drain, status, probed.outcomes, count_gpus(before.resources), has_jobs):
        return obstacle
    if not hook.settings.knows_when_to_resume:
        return ResumeObstacle("the hooks' settings have a mistake; run gpu-health-exporter slurm check-settings")
    if not hook.settings.resume:
        return ResumeObstacle("the GPUs work again, but the setting resume is off, so an admin must decide")
    note = required_pass.reason_to_stay_drained(hook, drain, status["gpus"], has_jobs)
    return ResumeObstacle(note, needs_admin=False) if note else None


def _is_being_tested(hook: Hook, node_state: SlurmNodeState) -> bool:
    """Says whether the required test, or a `qualify` that an admin started, is testing the GPUs.

    While the node runs jobs, a `qualify` is assumed to belong to one of the jobs, and does not count.
    """
    test = hook.records.required_test.last()
    return bool(test and test.is_running) or (not node_state.runs_jobs and hook.exporter.is_qualifying())


def _probe(hook: Hook, drain: Drain, status: Status) -> tuple[ProbeAnswer, bool]:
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
            "DRAIN" not in node_state.states
            or node_state.runs_jobs
            or "COMPLETING" in node_state.states
            or bool(hook.node.jobs(node_state))
        )
        if names and has_lock:
            try:
                return hook.exporter.probe(names, "none" if has_jobs else "reserved", hook.deadline), has_jobs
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
