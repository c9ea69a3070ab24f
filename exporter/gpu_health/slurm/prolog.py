"""The Prolog, which probes a job's GPUs and stops the job if they are unusable.

It also pauses the routine probes of these GPUs while the job starts.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import NamedTuple

from gpu_health.client.control import ProbeAnswer
from gpu_health.common.errors import CannotTell, UserError
from gpu_health.model.status import Outcome, Status
from gpu_health.slurm import drains, incidents, notices, user_messages, watchdog
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.job import Job, JobGpus, Trial
from gpu_health.slurm.leftovers import Baseline
from gpu_health.slurm.slurm_conf import count_gpus
from gpu_health.status import findings
from gpu_health.status.devices import Device, all_parts, named
from gpu_health.status.findings import Card, Finding

STOP_JOB = 75  # The exit status that tells slurm/prolog to stop the job. It is not 1, because a crash exits with 1.
_BLOCKING_REASONS = ("exclusive_held", "memory_full")  # the reasons for which a busy GPU can't take the job
# With these outcomes the exporter has at least started CUDA on the device, or has used up the Prolog's time.
_ANSWERED: tuple[Outcome, ...] = ("passed", "in_use", "exclusive", "timeout")
_RETRY_INTERVAL = 0.5
_RESET_CHECK_INTERVAL = 0.1
_TIME_TO_END = 1.0  # seconds before the deadline that are kept for ending the probes
_TIME_TO_CONCLUDE = 0.3  # seconds that are kept for telling Slurm the result, if the check of the GPUs does not return
_SHARE_FOR_WAITING = 0.25  # The Prolog waits for any one other process for at most this share of its time.


class _Checked(NamedTuple):
    """What the exporter has found out about the job's GPUs."""

    status: Status
    outcomes: Mapping[str, Outcome] = {}  # by the device's name; a device that was not probed is absent
    holders: tuple[Finding, ...] = ()  # the devices that another process keeps the job from using


def run(hook: Hook, job: Job) -> bool:
    """Runs the Prolog, and returns whether the job may start."""
    _stop_required_test(hook, job)
    reset_has_ended = _wait_for_reset(hook)
    status = hook.exporter.get_status(hook.deadline)
    if not reset_has_ended:  # The exporter is paused, but a job that started now could lose its GPU.
        return _conclude(hook, job, JobGpus(), status, _findings_of_reset(hook, status))
    try:
        job_gpus = hook.find_gpus(job, status, hook.deadline)
    except CannotTell as error:
        hook.log.warning(f"the GPUs of job {job.id} are not known: {error}")
        job_gpus = JobGpus()
    _warn_about_numbering(hook, job_gpus)
    notices.job_begins(hook, job, job_gpus, status)

    def go_by_first_status() -> int:
        hook.log.warning(f"the check of the GPUs of job {job.id} did not end within Slurm's time limit")
        is_known = job_gpus.names and not findings.is_paused(status)
        found = hook.faults(status, _possible_devices(status, job_gpus)) if is_known else []
        return 0 if _conclude(hook, job, job_gpus, status, found) else STOP_JOB

    with watchdog.exiting_at(max(hook.deadline, hook.node.deadline - _TIME_TO_CONCLUDE), go_by_first_status):
        latest, found = _check_gpus(hook, job, status, job_gpus)
    return _conclude(hook, job, job_gpus, latest, found)


def _conclude(hook: Hook, job: Job, job_gpus: JobGpus, status: Status, found: list[Finding]) -> bool:
    """Acts on what the check has found, and returns whether the job may start."""
    # The record is saved even if the job is stopped, because Slurm still runs the job's Epilog.
    hook.records.save_job(job.id, job_gpus, Baseline.of(status["gpus"]))
    if found and drains.add_findings(hook, found, status, stops_job=True):
        outcome = f"dry run: would stop job {job.id}" if hook.settings.dry_run else f"job {job.id} may not start"
        hook.log.warning(f"{outcome}: {findings.describe(found)}")
        if not hook.settings.dry_run:
            notices.job_was_stopped(hook, job, found, status)
            user_messages.about_stop(hook, job.id, found)
        return hook.settings.dry_run
    _pause_probes(hook, job_gpus, hook.settings.probe_pause)
    return True


def _time_for_waiting(hook: Hook) -> float:
    return (hook.deadline - time.monotonic()) * _SHARE_FOR_WAITING


def _stop_required_test(hook: Hook, job: Job) -> None:
    """Stops the required test if it is running. The job's arrival shows that someone has resumed the node."""
    if hook.records.required_test.end(time.monotonic() + 2 * _time_for_waiting(hook)):
        hook.log.warning(f"stopping the require-pass test, because job {job.id} is about to start")


def _wait_for_reset(hook: Hook) -> bool:
    """Waits for a reset of the hooks, during which someone has resumed the node. Returns False if the reset goes on."""
    until = time.monotonic() + 2 * _time_for_waiting(hook)
    while incidents.is_resetting(hook):
        if time.monotonic() >= until:
            return False
        time.sleep(_RESET_CHECK_INTERVAL)
    return True


def _findings_of_reset(hook: Hook, status: Status) -> list[Finding]:
    """Returns a finding for each GPU that is being reset, or one for the node if the log of incidents is lost."""
    log = hook.records.incidents()
    addresses = reset.gpus if (reset := log.planned or log.last("reset_started")) else ()
    gpus = [gpu for gpu in status["gpus"] if gpu["pci_bus_id"] in addresses]
    cards = [Card.of(gpu) for gpu in gpus] or [Card(address, address=address) for address in addresses]
    return [Finding("reset_required", card) for card in cards] or [Finding("reset_required")]


def _pause_probes(hook: Hook, job_gpus: JobGpus, seconds: float | None) -> None:
    if hook.settings.probe_pause and not hook.settings.dry_run:
        hook.exporter.pause_probes(job_gpus.names, seconds)


def _warn_about_numbering(hook: Hook, job_gpus: JobGpus) -> None:
    """Warns, once in each boot, that it is not known which GPUs Slurm's numbers mean."""
    if job_gpus.doubt and job_gpus.names and hook.records.is_new_advice(job_gpus.doubt):
        hook.log.warning(
            f"it is unclear which GPUs Slurm's numbers mean, because {job_gpus.doubt}. "
            "So every GPU that they may mean is checked before a job, and no exclusive-mode GPU is probed. "
            "Run `gpu-health-exporter slurm check-settings`, or see the setting `numbering` in the manual"
        )


def _check_gpus(hook: Hook, job: Job, status: Status, job_gpus: JobGpus) -> tuple[Status, list[Finding]]:
    """Checks the job's GPUs. Returns the latest status, and the findings that keep the job from starting."""
    if findings.is_paused(status):
        hook.log.info(f"job {job.id} starts without a GPU check: the exporter is paused")
        return status, []
    if hook.misses_gpus(status) and not job_gpus.is_certain:  # The job may have been given a GPU that is gone.
        return status, hook.faults(status)
    if not job_gpus.names:
        return status, _check_node(hook, job, status)
    if hook.settings.dry_run and hook.exporter.is_qualifying():
        hook.log.warning(f"dry run: would stop a qualify on the GPUs of job {job.id}, and probe them")
        return status, hook.faults(status, _possible_devices(status, job_gpus))

    is_reserved = job_gpus.is_certain and not (job.uses_mps or hook.conf.shares_gpus)
    # Pause now, or a routine probe could start after the Prolog's probe and before the job's pause is written.
    _pause_probes(hook, job_gpus, None)
    status, outcomes, holders = _probe_until_free(hook, job, status, job_gpus, is_reserved)
    if findings.is_paused(status):
        return status, []
    devices = _possible_devices(status, job_gpus)
    found = [*hook.faults(status, devices), *holders]
    if holders or any(device.status["state"] == "unavailable" for device in devices):
        return status, found
    unanswered = [part for part in devices if part.parts == [part] and outcomes.get(part.name) not in _ANSWERED]
    trials = [_trial(hook, part, status, job_gpus, is_reserved) for part in unanswered]
    # slurmd reads the MIG instances only when it starts, so it may give the job one that no longer exists.
    unknown = [uuid for uuid in job.uuids if uuid.startswith("MIG-") and not named(status["gpus"], [uuid])]
    trials += [Trial(uuid, Card(uuid, uuid)) for uuid in unknown]
    return status, found + _try_cuda(hook, job, trials)


def _possible_devices(status: Status, job_gpus: JobGpus) -> list[Device]:
    """Returns the job's devices and their MIG instances. A GPU stays fit while only some of its instances fail."""
    devices = named(status["gpus"], job_gpus.names)
    return devices + [part for device in devices for part in device.parts if part != device]


def _check_node(hook: Hook, job: Job, status: Status) -> list[Finding]:
    """Checks the node for a job none of whose GPUs was found. A broken driver can cause that inside a job's cgroup."""
    has_nvidia_gpus = bool(status["gpus"]) or hook.conf.has_nvidia_gpus
    # A node with another vendor's GPUs has no NVIDIA driver either. Any other fault shows that the driver is there.
    may_need_driver = has_nvidia_gpus is not False and not findings.has_condition(status, "driver_not_loaded")
    if may_need_driver and (node_wide := hook.faults(status, [])):
        return node_wide
    if has_nvidia_gpus:
        return _try_cuda(hook, job, [Trial()])
    hook.log.warning(f"job {job.id} starts without a GPU check: none of its GPUs is a known NVIDIA GPU")
    return []


def _trial(hook: Hook, part: Device, status: Status, job_gpus: JobGpus, is_reserved: bool) -> Trial:
    """Returns how the Prolog itself may try a device."""
    # Inside a job's cgroup, CUDA can't see a GPU that belongs to another job.
    if not part.gpu["uuid"] or (hook.exporter.is_inside_job and not job_gpus.is_certain):
        return Trial()
    # If Slurm counts more GPUs than the status shows, this GPU may have MIG instances that other jobs use.
    is_whole = count_gpus(hook.conf.resources) <= len(all_parts(status["gpus"]))
    is_unused = not part.processes and not part.status["unexplained_memory_bytes"]
    is_allowed = is_reserved and part.status["compute_mode"] != "prohibited"
    return Trial(part.name, Card.of(part.gpu), makes_context=is_allowed and is_whole and is_unused)


def _try_cuda(hook: Hook, job: Job, trials: list[Trial]) -> list[Finding]:
    if not trials or hook.exporter.is_paused():
        return []
    if time.monotonic() >= (deadline := hook.deadline - _TIME_TO_END):
        hook.log.warning(f"no time is left to check the GPUs of job {job.id}")
        return []
    hook.log.info(f"the exporter can't tell whether the GPUs of job {job.id} work, so the Prolog tries CUDA itself")
    found = hook.exporter.try_cuda(list(dict.fromkeys(trials)), deadline)
    return [] if hook.exporter.is_paused() else found  # A reset that began meanwhile would explain any failure.


def _probe_until_free(hook: Hook, job: Job, status: Status, job_gpus: JobGpus, is_reserved: bool) -> _Checked:
    """Probes the job's GPUs, and repeats that for up to `held-wait` while another process occupies one of them.

    Each probe reads its GPU again, so the probe also shows whether the other process has left.
    """
    names, wait_until = list(job_gpus.names), time.monotonic() + hook.settings.held_wait
    outcomes: dict[str, Outcome] = {}
    while True:
        began, earlier = time.monotonic(), status
        if not (probed := _probe(hook, job, names, is_reserved)):
            return _Checked(earlier, outcomes)
        # Without the daemon, a hung driver takes `poll.timeout` to show. There may be no time to see that twice.
        has_learnt_nothing = not probed.status["ready"] and set(probed.outcomes.values()) <= {"timeout"}
        status, outcomes = earlier if has_learnt_nothing else probed.status, outcomes | dict(probed.outcomes)
        job_devices = named(status["gpus"], job_gpus.names)
        if probed.held_by:  # A `qualify` that did not stop would leave too little of the GPU for the job.
            tested = [device for device in job_devices if _is_qualifying(device)]
            return _Checked(status, outcomes, tuple(Finding("qualifying", Card.of(each.gpu)) for each in tested))
        if any(device.status["state"] == "unavailable" for device in job_devices):
            return _Checked(status, outcomes)
        # If a GPU's probe timed out, the GPU's status may be out of date. That GPU counts as occupied only if it was
        # also occupied in the previous status.
        held_before = {device.name for device in named(earlier["gpus"], names) if why_held(device, job)}
        held = [
            device
            for device in (job_devices if is_reserved else _held_by_no_job(hook, job, status, job_gpus))
            if why_held(device, job) and (outcomes.get(device.name) != "timeout" or device.name in held_before)
        ]
        now = time.monotonic()
        if not held or now >= wait_until or now + _RETRY_INTERVAL + (now - began) > hook.deadline - _TIME_TO_END:
            return _Checked(status, outcomes, tuple(Finding(why_held(each, job), Card.of(each.gpu)) for each in held))
        time.sleep(_RETRY_INTERVAL)
        names = [device.name for device in held]


def _held_by_no_job(hook: Hook, job: Job, status: Status, job_gpus: JobGpus) -> list[Device]:
    """Returns the GPUs that the job will most likely get, if something that belongs to no Slurm job occupies them."""
    held = [
        device
        for device in named(status["gpus"], job_gpus.likely)
        if why_held(device, job) and not any(process.get("slurm_job") for process in device.processes)
    ]
    try:  # The owner of a process is not always known, so no other job may be on the node at all.
        return held if held and hook.node.jobs(hook.node.read_state()) <= {job.id} else []
    except UserError as error:
        hook.log.warning(f"assuming that other jobs run on this node, because Slurm could not be asked: {error}")
        return []


def _probe(hook: Hook, job: Job, names: list[str], is_reserved: bool) -> ProbeAnswer | None:
    """Has the exporter probe the named devices once. Returns None if the probe could not be run."""
    try:
        # Wait for a health check that is still probing. That can happen just after someone has resumed the node.
        with hook.records.lock("probe", _time_for_waiting(hook), shared=True):
            probed = hook.exporter.probe(names, "reserved" if is_reserved else "before_job", hook.deadline)
    except CannotTell as error:
        hook.log.warning(f"the exporter did not probe the GPUs of job {job.id}: {error}")
        return None
    if timed_out := [name for name, outcome in probed.outcomes.items() if outcome == "timeout"]:
        hook.log.warning(f"the Prolog's time ran out for job {job.id} before the probe of {', '.join(timed_out)} ended")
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
