"""Drains the node while a GPU is unusable, and resumes it on evidence that all we drained it for is over."""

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

_LONGEST_JOB = 90 * 86400
_TRIAL_ENDS_WITHIN = 5.0


def run(hook: Hook) -> None:
    settings, deadline = hook.settings, hook.started + hook.settings.check_timeout
    hook.records.forget_jobs(older_than=_LONGEST_JOB)
    before = hook.node.standing()
    drain = hook.our_drain(before)
    if "DRAIN" not in before.states and hook.records.trials.end(time.monotonic() + _TRIAL_ENDS_WITHIN):
        hook.log.warning("the test of require-pass was told to end, since someone has resumed the node")
    # While a job ends, a site's epilog may take our own probe for a leftover.
    may_probe = "COMPLETING" not in before.states
    status = hook.exporter.look(deadline, probes=may_probe and not drain)
    probed, has_jobs = ProbeAnswer(status, {}), True
    is_being_tested = bool(drain) and _is_being_tested(hook, before)
    may_probe &= not is_being_tested  # a reserved probe would end the test
    if drain and may_probe and before.may_resume and not hook.why_not_drain(status, heed_boot=False):
        # Even while a fault shows: on an exclusive GPU, nothing else would end a failed probe.
        probed, has_jobs = _probe(hook, drain, status, deadline)
    status = probed.status
    left = [finding for finding in drain.findings if _remains(finding, status)] if drain else []

    if faults := findings.faults(status, settings.fail_on):
        hook.note_fault()
        if excuse := hook.why_not_drain(status):
            hook.log.info(f"not draining, as {excuse}: {findings.describe(faults)}")
        else:
            hook.replace_findings(before, [*faults, *left], status)
    elif status["fit"] is None:
        hook.log.info(summary.conclude(status, (), complete=True)[1])
    elif is_being_tested:
        hook.log.info("not resuming while the GPUs are being tested")
    elif left:
        hook.log.info(f"not resuming before this is seen to be over: {findings.describe(left)}")
    elif drain and settings.resume and before.may_resume:
        _resume(hook, before, drain, probed, has_jobs)


def _is_being_tested(hook: Hook, standing: SlurmNodeState) -> bool:
    """By the required test, or by an admin's qualify. One that a job runs is that job's own affair."""
    trial = hook.records.trials.last()
    return bool(trial and trial.is_running) or (not standing.runs_jobs and hook.exporter.is_qualifying())


def _probe(hook: Hook, drain: Drain, status: Status, deadline: float) -> tuple[ProbeAnswer, bool]:
    """Also returns whether the node may have a job. Only if it has none are its GPUs ours to reserve."""
    faulty = [finding.card.find(status["gpus"]) for finding in findings.faults(status, ()) if finding.card]
    suspects = resume_rules.to_probe(drain, status["gpus"])
    names = [Device(gpu).name for gpu in status["gpus"] if gpu in suspects or gpu in faulty]
    with hook.records.lock("probe", timeout=0) as is_ours:
        now = hook.node.standing()
        has_jobs = not now.is_ours or now.runs_jobs or "COMPLETING" in now.states or bool(hook.node.jobs_with_steps())
        if names and is_ours:
            try:
                return hook.exporter.probe(names, "none" if has_jobs else "reserved", deadline), has_jobs
            except CannotTell as error:
                hook.log.warning(f"the GPUs were not probed: {error}")
    return ProbeAnswer(status, {}), has_jobs


def _remains(finding: Finding, status: Status) -> bool:
    """For what drains a node though it makes no GPU unavailable: a leftover, or a holder that the Prolog met."""
    gpu = finding.card and finding.card.find(status["gpus"])
    conditions = [condition for part in Device(gpu).parts for condition in part.status["conditions"]] if gpu else []
    is_held = any(condition["reason"] == finding.what and condition["effect"] == "busy" for condition in conditions)
    return is_held or leftovers.remains(finding, status["gpus"])


def _resume(hook: Hook, before: SlurmNodeState, drain: Drain, probed: ProbeAnswer, has_jobs: bool) -> None:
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
