"""Starts a reset or a reboot, and waits for the exporter or for slurmd afterwards."""

from __future__ import annotations

import shlex
import shutil
import time

from gpu_health.common.errors import CannotTell
from gpu_health.model.incidents import IncidentEvent
from gpu_health.model.status import Status
from gpu_health.slurm import drains, incidents
from gpu_health.slurm.background import BackgroundRun, FollowUp
from gpu_health.slurm.drain_reason import Note
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.node_state import SlurmNodeState
from gpu_health.slurm.repair.plan import Need
from gpu_health.slurm.way_back import Hold
from gpu_health.status import findings

NVIDIA_SMI = "nvidia-smi"
_PAUSE_OUTLASTS_RESET = 10.0  # seconds; a reset that runs out of time is killed within them
_RESET_IS_RECENT = 60.0
_SHARE_FOR_WAITING = 1 / 3  # the share of the health check's time for which it waits for the GPUs' first readings
_STATUS_INTERVAL = 0.2
_RECHECK_DELAY, _MOST_RECHECKS = 2, 15  # the seconds before an extra health check, and the most such checks in one boot


def start(hook: Hook, node_state: SlurmNodeState, hold: Hold, need: Need) -> None:
    """Starts the step. Raises UserError if it can't be started."""
    addresses = [gpu["pci_bus_id"] for gpu in need.gpus]
    # A step that is not on the disk could be taken again and again.
    if not (planned := incidents.plan(hook, need.step, addresses, findings.describe(hold.faults))):
        raise CannotTell("the step can't be saved in the state folder")
    if need.step == "reset":
        _start_reset(hook, planned, need)
    else:
        note = Note("Slurm is rebooting the node", True, (*incidents.tried_steps(hook, node_state), "reboot"))
        drains.reboot(hook, node_state, hold.found, hold.status, note)


def _start_reset(hook: Hook, planned: IncidentEvent, need: Need) -> None:
    program = shutil.which(NVIDIA_SMI, path=hook.settings.path) or NVIDIA_SMI
    reset = [program, "-i", ",".join(planned.gpus), "-r", *["bus"] * need.resets_bus]
    timeout, runner = hook.settings.reset_timeout, hook.records.reset
    runner.start(
        BackgroundRun(shlex.join(reset), planned.at, planned.boot_id, planned.at, tries=1),
        hook.exporter.paused_command(reset, timeout + _PAUSE_OUTLASTS_RESET),
        hook.node.environment,
        timeout,
        FollowUp(hook.exporter.health_check_command(), after_a_failure=True),
    )
    hook.log.warning(f"started {shlex.join(reset)}; its output goes to {runner.log}")


def check_again_soon(hook: Hook) -> None:
    """Starts another health check in a moment, because the node has booted and is not ready for its test yet.

    slurmd registers only after its first health check has ended, so that check can't wait for the registration. Slurm's
    next health check may be a whole interval away.
    """
    runner, boot_id, now = hook.records.recheck, hook.records.boot_id, time.time()
    last = run if (run := runner.last()) and run.boot_id == boot_id else None
    if last and (last.is_running or last.tries >= _MOST_RECHECKS):
        return
    wait = ["sleep", str(_RECHECK_DELAY)]
    runner.start(
        BackgroundRun(shlex.join(wait), now, boot_id, now, tries=last.tries + 1 if last else 1),
        wait,
        hook.node.environment,
        2 * _RECHECK_DELAY,
        FollowUp(hook.exporter.health_check_command(), after_a_failure=True),
    )


def get_status(hook: Hook) -> Status:
    """Returns the node's status. Just after a reset, it waits until the daemon has read the GPUs again."""
    ended = hook.records.incidents().last("reset_done", "reset_failed")
    if not ended or ended.boot_id != hook.records.boot_id:
        return hook.exporter.get_status(hook.deadline)
    hook.exporter.tell_daemon()
    is_recent = time.monotonic() - ended.seconds_since_boot < _RESET_IS_RECENT
    until = time.monotonic() + (hook.deadline - time.monotonic()) * _SHARE_FOR_WAITING * is_recent
    while True:
        status = hook.exporter.get_status(hook.deadline)
        is_complete = all(gpu["state"] != "unknown" for gpu in status["gpus"])
        if is_complete or not hook.exporter.daemon_has_answered or time.monotonic() >= until:
            return status
        time.sleep(_STATUS_INTERVAL)
