"""Probes a job's GPUs, keeps the job off them if they are unusable, and keeps probes away while it starts."""

from __future__ import annotations

import time

from gpu_health.client.control import ProbeAnswer
from gpu_health.common.errors import CannotTell, UserError
from gpu_health.model.status import Status
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.job import Job, JobGpus
from gpu_health.slurm.leftovers import Baseline
from gpu_health.status import findings
from gpu_health.status.devices import Device, named
from gpu_health.status.findings import Card, Finding

SHUTS_OUT = ("exclusive_held", "memory_full")
_LOOK_INTERVAL = 0.5
_TIME_TO_END = 1.0


def run(hook: Hook, job: Job) -> bool:
    """Returns whether the job may start. In doubt it may."""
    deadline = hook.started + hook.settings.prolog_timeout
    allotment = JobGpus()
    if hook.records.trials.end(hook.started + hook.settings.prolog_timeout / 2):  # someone has resumed the node
        hook.log.warning(f"the test of require-pass was told to end, for job {job.id}")
    try:
        status, allotment = hook.look_for(job, deadline)
        _advise(hook, allotment)
        status, found = _examine(hook, job, status, allotment, deadline)
    except CannotTell as error:
        hook.log.warning(f"job {job.id} starts unchecked: {error}")
    else:
        # Also for a job that is stopped, since Slurm runs its Epilog all the same.
        hook.records.save_job(job.id, allotment, Baseline.of(status["gpus"]))
        if found:
            hook.log.warning(f"job {job.id} may not start: {findings.describe(found)}")
            try:
                hook.add_findings(found, status)  # or Slurm's reason is a bare "Prolog error"
            except UserError as error:
                hook.log.warning(str(error))
            return False
    if hook.settings.probe_pause:
        hook.exporter.pause_probes(allotment.names, hook.settings.probe_pause)
    return True


def _advise(hook: Hook, allotment: JobGpus) -> None:
    if allotment.doubt and allotment.names and hook.records.is_news(allotment.doubt):
        hook.log.warning(
            f"Slurm's GPU numbers are in doubt, as {allotment.doubt}. Until the hooks' settings have `numbering` "
            "(device-files, pci, or the devices in the order of slurmd -G), no exclusive-mode GPU is probed for a job"
        )


def _examine(hook: Hook, job: Job, status: Status, allotment: JobGpus, deadline: float) -> tuple[Status, list[Finding]]:
    """The last status, and what keeps the job from starting."""
    if findings.is_paused(status):
        hook.log.info(f"job {job.id} starts unchecked: the exporter is paused")
        return status, []
    if hook.has_lost_all(status):
        return status, findings.faults(status, hook.settings.fail_on)
    if allotment.is_short and findings.has_condition(status, "gpu_missing") and status["gpus"]:
        return status, findings.faults(status, hook.settings.fail_on)
    if not allotment.names:
        # Inside a job's cgroup, only a driver that works shows any GPU. One that is absent may be nobody's loss.
        node_wide = findings.faults(status, hook.settings.fail_on, [])
        if node_wide and not findings.has_condition(status, "driver_not_loaded"):
            return status, node_wide
        hook.log.warning(f"job {job.id} starts unchecked: none of its GPU numbers is a known NVIDIA GPU")
        return status, []

    is_reserved = allotment.is_certain and not (job.uses_mps or hook.conf.shares_gpus)
    if hook.settings.probe_pause:  # or a routine probe could follow ours before the job's own pause is written
        hook.exporter.pause_probes(allotment.names, None)
    return _probe_until_free(hook, job, status, allotment, is_reserved, deadline)


def _probe_until_free(
    hook: Hook, job: Job, status: Status, allotment: JobGpus, is_reserved: bool, deadline: float
) -> tuple[Status, list[Finding]]:
    """Each probe reads its GPU afresh, so it is also how we wait for a holder to leave."""
    names, wait_until = list(allotment.names), time.monotonic() + hook.settings.held_wait
    while True:
        began, earlier = time.monotonic(), status
        probed = _probe(hook, job, names, is_reserved, deadline)
        status = probed.status if probed else earlier
        if findings.is_paused(status):
            return status, []
        own = named(status["gpus"], allotment.names)
        if found := findings.faults(status, hook.settings.fail_on, own):
            return status, found
        if probed and probed.held_by and (tested := [device for device in own if _is_qualifying(device)]):
            return status, [Finding("qualifying", Card.of(device.gpu)) for device in tested]  # it would starve the job
        if not is_reserved or not probed or probed.held_by:
            return status, []
        # Where the probe ran out of time its reading may be old, so a holder must have been seen twice.
        held_before = {device.name for device in named(earlier["gpus"], names) if why_held(device, job)}
        held = [
            device
            for device in own
            if why_held(device, job) and (probed.outcomes.get(device.name) != "timeout" or device.name in held_before)
        ]
        now = time.monotonic()
        if not held or now >= wait_until or now + _LOOK_INTERVAL + (now - began) > deadline - _TIME_TO_END:
            return status, [Finding(why_held(device, job), Card.of(device.gpu)) for device in held]
        time.sleep(_LOOK_INTERVAL)
        names = [device.name for device in held]


def _probe(hook: Hook, job: Job, names: list[str], is_reserved: bool, deadline: float) -> ProbeAnswer | None:
    try:
        # A health check may be probing the GPUs of a drained node that someone has just resumed.
        with hook.records.lock("probe", deadline - time.monotonic(), shared=True):
            probed = hook.exporter.probe(names, "reserved" if is_reserved else "before_job", deadline)
    except CannotTell as error:
        hook.log.warning(f"the GPUs of job {job.id} were not probed: {error}")
        return None
    if late := [name for name, outcome in probed.outcomes.items() if outcome == "timeout"]:
        hook.log.warning(f"prolog-timeout ran out for job {job.id} before the probe of {', '.join(late)} ended")
    if probed.held_by:
        hook.log.warning(f"a probe or qualify is stuck in the driver: pid {', '.join(map(str, probed.held_by))}")
    return probed


def _is_qualifying(device: Device) -> bool:
    conditions = (condition for part in device.parts for condition in part.status["conditions"])
    return any(condition["reason"] == "qualifying" for condition in conditions)


def why_held(device: Device, job: Job) -> str:
    """The reason for which a stranger on that device would shut the job out; empty if there is none."""
    if any(process["mps_server"] or job.is_named(process.get("slurm_job")) for process in device.processes):
        return ""
    reasons = (condition["reason"] for condition in device.status["conditions"] if condition["effect"] == "busy")
    return next((reason for reason in reasons if reason in SHUTS_OUT), "")
