"""Tells a job's user that the Prolog has stopped the job, or that one of the job's GPUs has failed.

Slurm delivers each message. The hooks run as root, so they never write to a user's file themselves.
"""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Sequence

from gpu_health.common.errors import UserError
from gpu_health.history.findings import of_reason
from gpu_health.model.status import Status
from gpu_health.slurm.hook import Hook
from gpu_health.status.devices import Device, named
from gpu_health.status.findings import Card, Finding, describe

_OPENING = "gpu-health: "
_LONGEST_CAUSE = 160


def about_stop(hook: Hook, job_id: str, found: Sequence[Finding]) -> None:
    """Tells the user why the Prolog did not let the job start."""
    _tell(hook, job_id, f"{hook.node.name} did not start this job, because of a GPU problem", found)


def about_failures(hook: Hook, status: Status, faults: Sequence[Finding]) -> None:
    """Tells each running job, once, that its hardware has failed. Such a job often hangs and does not end."""
    failures = [fault for fault in faults if of_reason(fault.what) == "hardware"]
    if not failures or not hook.settings.tell_users or hook.settings.dry_run:
        return
    for job_id, cards in _cards_by_job(hook, status).items():
        own = [fault for fault in failures if fault.card is None or fault.card in cards]
        if own and time.monotonic() < hook.deadline and hook.records.is_first_message(job_id):
            _tell(hook, job_id, f"a GPU fault on {hook.node.name} may affect this job", own)


def _cards_by_job(hook: Hook, status: Status) -> dict[str, set[Card]]:
    """Returns the GPUs that each job certainly has, from the Prolog's records and from the GPUs' processes."""
    cards = {
        job_id: {Card.of(device.gpu) for device in named(status["gpus"], job_gpus.names) if job_gpus.is_certain}
        for job_id, job_gpus in hook.records.running_jobs().items()
    }
    for gpu in status["gpus"]:
        for job_id in filter(str.isdecimal, (process.get("slurm_job", "") for process in Device(gpu).processes)):
            cards.setdefault(job_id, set()).add(Card.of(gpu))
    return cards


def _tell(hook: Hook, job_id: str, what_happened: str, found: Sequence[Finding]) -> None:
    """Sends the message, and leaves it in the job's Comment. A batch job that has not started gets only the Comment."""
    if not hook.settings.tell_users:
        return
    # sacct separates its columns with "|", and scontrol gives quotes a meaning.
    cause = re.sub(r"[^\w :;,./-]", "", describe(found))[:_LONGEST_CAUSE]
    message = f"{_OPENING}{what_happened} ({cause}). For advice, run: gpu-health-exporter doctor --job {job_id}"
    with contextlib.suppress(UserError):  # Slurm refuses if the job has nobody to show the message to.
        hook.node.notify(job_id, message)
    try:
        name, comment = hook.node.comment_of(job_id)
        if not comment or comment.startswith(_OPENING):  # A comment that the user wrote is never changed.
            hook.node.set_comment(name, message)
    except UserError as error:
        hook.log.info(f"the Comment of job {job_id} was not set: {error}")
