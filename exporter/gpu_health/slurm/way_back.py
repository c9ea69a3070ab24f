"""Finds out what keeps a node drained that the hooks have drained. It probes the GPUs, and starts the required test."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpu_health.client.control import ProbeAnswer
from gpu_health.common.errors import CannotTell
from gpu_health.model.status import Status
from gpu_health.slurm import incidents, leftovers, reporting, required_pass
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.node_state import SlurmNodeState
from gpu_health.slurm.slurm_conf import count_gpus
from gpu_health.status import findings, resume_rules
from gpu_health.status.devices import Device
from gpu_health.status.findings import Finding
from gpu_health.status.resume_rules import Drain, ResumeObstacle


class Hold(NamedTuple):
    """Why a node stays drained."""

    status: Status
    found: Sequence[Finding]  # what the drain reason must name
    note: str = ""
    needs_admin: bool = False  # whether an admin must act, even if the node still has jobs
    faults: Sequence[Finding] = ()  # what makes the node unfit now
    hands_off: str = ""  # why the GPUs must be left alone for now, apart from jobs
    has_jobs: bool = True
    keeps_reason: bool = False  # whether the drain reason must stay as it is


def find_hold(hook: Hook, before: SlurmNodeState, drain: Drain, status: Status) -> Hold | None:
    """Returns why the node stays drained, or None if there is evidence that every cause of the drain is gone."""
    in_slurm = before.why_not_resume(reporting.has_booted_anew(hook, before))
    probed, has_jobs = ProbeAnswer(status, {}), True
    # A probe that reserves the GPUs would stop a test. And while a job is ending, the site's own Epilog could mistake a
    # probe for a process that the job left behind.
    hands_off = (
        in_slurm
        or (required_pass.running_note(hook) if is_being_tested(hook, before) else "")
        or hook.why_not_drain(status, apply_boot_grace=False)
        or ("a job is still ending" if "COMPLETING" in before.states else "")
    )
    if not hands_off:
        # Probe even if the status shows a fault. Routine probes skip a GPU in exclusive mode, so only this probe can
        # clear the fault that a failed probe has left on such a GPU.
        probed, has_jobs = _probe(hook, drain, status)
    status = probed.status
    remaining = [finding for finding in drain.findings if _remains(finding, status)]

    if faults := hook.faults(status):
        hook.note_fault()
        why_not = hook.why_not_drain(status)
        hold = Hold(status, [*faults, *remaining], "", bool(remaining), faults, hands_off or why_not, has_jobs)
        if gone := hook.misses_gpus(status) and resume_rules.absent(
            drain, status["gpus"], count_gpus(before.resources)
        ):
            return hold._replace(note=gone.text, needs_admin=True)
        if why_not:
            hook.log.info(f"not draining, because {why_not}: {findings.describe(faults)}")
        return hold._replace(keeps_reason=bool(why_not))
    if remaining:
        hook.log.info(f"not resuming until these problems are known to be gone: {findings.describe(remaining)}")
        return Hold(status, remaining, needs_admin=True)
    # A new note would change the time of the reason, which may be the only evidence of the node's new boot.
    if before.awaits_slurmd and "DOWN" in before.states:
        hook.log.info("not resuming until slurmd has registered with the controller")
        return Hold(status, drain.current, keeps_reason=True)
    obstacle = ResumeObstacle(hands_off, False) if hands_off else _obstacle(hook, before, drain, probed, has_jobs)
    if not obstacle:
        return None
    hook.log.info(f"not resuming: {obstacle.text}")
    return Hold(status, drain.current, obstacle.text, obstacle.needs_admin)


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
    after_a_repair = bool(incidents.tried_steps(hook, before))
    return required_pass.obstacle(hook, drain, status["gpus"], has_jobs, after_a_repair)


def is_being_tested(hook: Hook, node_state: SlurmNodeState) -> bool:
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
