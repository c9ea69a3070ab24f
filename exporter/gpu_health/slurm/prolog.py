"""The Prolog, which probes a job's GPUs and stops the job if they are unusable.

It also pauses the routine probes of these GPUs while the job starts.
"""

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

_BLOCKING_REASONS = ("exclusive_held", "memory_full")  # the reasons for which a busy GPU can't take the job
_RETRY_INTERVAL = 0.5
_TIME_TO_END = 1.0  # seconds before the deadline that are kept for finishing the hook


def run(hook: Hook, job: Job) -> bool:
    """Runs the Prolog, and returns whether the job may start. If the GPUs can't be checked, the job may start."""
    deadline = hook.started + hook.settings.prolog_timeout
    job_gpus = JobGpus()
    # If a job arrives during the required test, someone has resumed the node, and the test must stop.
    if hook.records.required_test.end(hook.started + hook.settings.prolog_timeout / 2):
        hook.log.warning(f"stopping the require-pass test, because job {job.id} is about to start")
    try:
        status, job_gpus = hook.find_status_and_gpus(job, deadline)
        _warn_about_numbering(hook, job_gpus)
        status, found = _check_gpus(hook, job, status, job_gpus, deadline)
    except CannotTell as error:
        hook.log.warning(f"job {job.id} starts without a GPU check: {error}")
    else:
        # The record is saved even if the job is stopped, because Slurm still runs the job's Epilog.
        hook.records.save_job(job.id, job_gpus, Baseline.of(status["gpus"]))
        if found:
            hook.log.warning(f"job {job.id} may not start: {findings.describe(found)}")
            try:
                hook.add_findings(found, status)  # Otherwise Slurm's drain reason is only "Prolog error".
            except UserError as error:
                hook.log.warning(str(error))
            return False
    if hook.settings.probe_pause:
        hook.exporter.pause_probes(job_gpus.names, hook.settings.probe_pause)
    return True


def _warn_about_numbering(hook: Hook, job_gpus: JobGpus) -> None:
    """Warns, once in each boot, that the order of Slurm's GPU numbers is not known."""
    if job_gpus.doubt and job_gpus.names and hook.records.is_new_advice(job_gpus.doubt):
        hook.log.warning(
            f"it is unclear which GPUs Slurm's numbers mean, because {job_gpus.doubt}. "
            "Set `numbering` in the hooks' settings to device-files, to pci, "
            "or to a list of the GPUs in the order that slurmd -G prints. "
            "Until then, no exclusive-mode GPU is probed before a job"
        )


def _check_gpus(
    hook: Hook, job: Job, status: Status, job_gpus: JobGpus, deadline: float
) -> tuple[Status, list[Finding]]:
    """Checks the job's GPUs. Returns the latest status, and the findings that keep the job from starting."""
    if findings.is_paused(status):
        hook.log.info(f"job {job.id} starts without a GPU check: the exporter is paused")
        return status, []
    if hook.has_lost_all_gpus(status):
        return status, findings.faults(status, hook.settings.fail_on)
    if job_gpus.is_short and findings.has_condition(status, "gpu_missing") and status["gpus"]:
        return status, findings.faults(status, hook.settings.fail_on)
    if not job_gpus.names:
        # None of the job's GPUs was found. A broken driver can cause that inside a job's cgroup, so a fault of the
        # whole node stops the job. A driver that is not loaded is the exception: the job may not need an NVIDIA GPU.
        node_wide = findings.faults(status, hook.settings.fail_on, [])
        may_have_gpus = status["gpus"] or not hook.has_no_nvidia_gpu_in_slurm()
        if node_wide and may_have_gpus and not findings.has_condition(status, "driver_not_loaded"):
            return status, node_wide
        hook.log.warning(f"job {job.id} starts without a GPU check: none of its GPUs is a known NVIDIA GPU")
        return status, []

    is_reserved = job_gpus.is_certain and not (job.uses_mps or hook.conf.shares_gpus)
    # Pause now, or a routine probe could start after the Prolog's probe and before the job's pause is written.
    if hook.settings.probe_pause:
        hook.exporter.pause_probes(job_gpus.names, None)
    return _probe_until_free(hook, job, status, job_gpus, is_reserved, deadline)


def _probe_until_free(
    hook: Hook, job: Job, status: Status, job_gpus: JobGpus, is_reserved: bool, deadline: float
) -> tuple[Status, list[Finding]]:
    """Probes the job's GPUs, and repeats that for up to `held-wait` while another process occupies one of them.

    Returns the latest status, and the findings that keep the job from starting. Each probe reads its GPU again, so the
    probe also shows whether the other process has left.
    """
    names, wait_until = list(job_gpus.names), time.monotonic() + hook.settings.held_wait
    while True:
        began, earlier = time.monotonic(), status
        probed = _probe(hook, job, names, is_reserved, deadline)
        status = probed.status if probed else earlier
        if findings.is_paused(status):
            return status, []
        job_devices = named(status["gpus"], job_gpus.names)
        if found := findings.faults(status, hook.settings.fail_on, job_devices):
            return status, found
        if probed and probed.held_by and (tested := [device for device in job_devices if _is_qualifying(device)]):
            # A `qualify` that did not stop would leave too little of the GPU for the job.
            return status, [Finding("qualifying", Card.of(device.gpu)) for device in tested]
        if not is_reserved or not probed or probed.held_by:
            return status, []
        # If a GPU's probe timed out, the GPU's status may be out of date. That GPU counts as occupied only if it was
        # also occupied in the previous status.
        held_before = {device.name for device in named(earlier["gpus"], names) if why_held(device, job)}
        held = [
            device
            for device in job_devices
            if why_held(device, job) and (probed.outcomes.get(device.name) != "timeout" or device.name in held_before)
        ]
        now = time.monotonic()
        if not held or now >= wait_until or now + _RETRY_INTERVAL + (now - began) > deadline - _TIME_TO_END:
            return status, [Finding(why_held(device, job), Card.of(device.gpu)) for device in held]
        time.sleep(_RETRY_INTERVAL)
        names = [device.name for device in held]


def _probe(hook: Hook, job: Job, names: list[str], is_reserved: bool, deadline: float) -> ProbeAnswer | None:
    """Probes the named devices once. Returns None if the probe could not be run."""
    try:
        # Wait for a health check that is still probing. That can happen just after someone has resumed the node.
        with hook.records.lock("probe", deadline - time.monotonic(), shared=True):
            probed = hook.exporter.probe(names, "reserved" if is_reserved else "before_job", deadline)
    except CannotTell as error:
        hook.log.warning(f"the GPUs of job {job.id} were not probed: {error}")
        return None
    if timed_out := [name for name, outcome in probed.outcomes.items() if outcome == "timeout"]:
        hook.log.warning(f"prolog-timeout ran out for job {job.id} before the probe of {', '.join(timed_out)} ended")
    if probed.held_by:
        hook.log.warning(f"a probe or qualify is stuck in the driver: pid {', '.join(map(str, probed.held_by))}")
    return probed


def _is_qualifying(device: Device) -> bool:
    conditions = (condition for part in device.parts for condition in part.status["conditions"])
    return any(condition["reason"] == "qualifying" for condition in conditions)


def why_held(device: Device, job: Job) -> str:
    """Returns "exclusive_held" or "memory_full" if another process keeps the job from using the device, or else ""."""
    if any(process["mps_server"] or job.is_named(process.get("slurm_job")) for process in device.processes):
        return ""
    reasons = (condition["reason"] for condition in device.status["conditions"] if condition["effect"] == "busy")
    return next((reason for reason in reasons if reason in _BLOCKING_REASONS), "")
