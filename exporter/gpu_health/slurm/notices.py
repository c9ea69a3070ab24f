"""Tells the daemon when a job gets its GPUs and gives them back, so that the history ties a fault to the right job."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from gpu_health.model.facts import NODE
from gpu_health.model.job_notices import JobNotice, StopCause
from gpu_health.model.status import Status
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.job import Job, JobGpus
from gpu_health.state import job_notices
from gpu_health.status.devices import named
from gpu_health.status.findings import Finding


def _notice(hook: Hook, job: Job) -> JobNotice:
    return JobNotice("epilog", job.id, hook.records.boot_id, time.monotonic(), job.sluid)


def _send(hook: Hook, notice: JobNotice) -> None:
    try:
        job_notices.send(hook.exporter.folder, notice, time.time())
    except OSError as error:
        hook.log.warning(f"the daemon was not told about job {notice.job}: {error.strerror}")


def job_begins(hook: Hook, job: Job, job_gpus: JobGpus, status: Status) -> None:
    devices = named(status["gpus"], job_gpus.names)
    is_shared = job.uses_mps or hook.conf.shares_gpus or any(device.gpu["mig_instances"] for device in devices)
    notice = replace(
        _notice(hook, job),
        kind="prolog",
        gpus=tuple(dict.fromkeys(device.gpu["pci_bus_id"] for device in devices)),
        is_certain=job_gpus.is_certain,
        count=len(job.uuids or job.numbers),
        is_shared=is_shared,
    )
    _send(hook, notice)


def job_was_stopped(hook: Hook, job: Job, found: Sequence[Finding], status: Status) -> None:
    causes = tuple(_stop_cause(finding, status) for finding in found)
    _send(hook, replace(_notice(hook, job), kind="stopped", causes=causes))


def job_has_ended(hook: Hook, job: Job) -> None:
    _send(hook, _notice(hook, job))


def _stop_cause(finding: Finding, status: Status) -> StopCause:
    gpu = finding.card.find(status["gpus"]) if finding.card else None
    # The message of a "busy" condition names another user's process, so it is left out.
    conditions = (each for each in (gpu or status)["conditions"] if each["effect"] != "busy")
    message = next((each["message"] for each in conditions if each["reason"] == finding.what), "")
    return StopCause(finding.what, finding.card.address if finding.card else NODE, message)
