"""Keeps the hooks' report about the node up to date during a health check. The daemon turns the report into metrics."""

from __future__ import annotations

import time
from dataclasses import replace

from gpu_health.model.slurm_report import RepairStage, SlurmReport
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.node_state import SlurmNodeState

_EARLIER_BOOT = "earlier"  # stands for a boot whose id was not saved
# Slurm replaces the drain reason with a text that starts like this when slurmd reports too few GPUs.
_TOO_FEW_GPUS = "gres/gpu"


def has_booted_anew(hook: Hook, node_state: SlurmNodeState) -> bool:
    """Says whether a node that the hooks drained has booted since they last saw that it was not DOWN.

    It also saves what the next health check needs to answer that. If nothing was saved, as on a node without a disk,
    Slurm's own times decide.
    """
    report, this_boot = hook.records.report(), hook.records.boot_id
    boot_id = report.boot_id
    is_down, is_registered = "DOWN" in node_state.states, not node_state.awaits_slurmd
    if not is_down and hook.is_booting:  # Slurm may yet mark the node DOWN for an unplanned reboot.
        boot_id = boot_id or _EARLIER_BOOT
    elif not is_down and is_registered:
        boot_id = this_boot
    elif is_registered and not boot_id:
        boot_id = _EARLIER_BOOT if hook.node.has_booted_since_reason() else this_boot
    hook.records.save_report(replace(report, boot_id=boot_id, drained_since=report.drained_since or time.time()))
    return boot_id not in ("", this_boot)


def note_waiting(hook: Hook, is_waiting: bool, stage: RepairStage | None = None) -> None:
    """Reports whether the drained node waits for an admin, and where its repair stands.

    Does nothing if the node has just been resumed.
    """
    if (report := hook.records.report()).drained_since is not None:
        since = (report.waiting_since or time.time()) if is_waiting else None
        report = replace(report, waiting_since=since, repair_stage=stage, is_dry_run=hook.settings.dry_run)
        hook.records.save_report(report)


def note_no_drain(hook: Hook, before: SlurmNodeState, began: float) -> None:
    """Reports on a node that had no drain of the hooks when the health check began, at the Unix time `began`."""
    report = hook.records.report()
    if report.drained_since is not None and before.is_out_of_service and before.reason.startswith(_TOO_FEW_GPUS):
        # The hooks can't know whether an admin had taken the drain over before Slurm replaced the reason.
        hook.log.info(f"not resuming, because Slurm has replaced the reason: {before.reason}")
        note_waiting(hook, is_waiting=True)
    elif max(report.drained_since or 0, report.over_limit_at or 0) < began:  # No hook has reported anything since.
        hook.records.save_report(SlurmReport(is_dry_run=hook.settings.dry_run))
