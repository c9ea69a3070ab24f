"""While the taint is off for a repairing pod, a cordon stands in for it.

Every DaemonSet's pods tolerate a cordon, and a job's don't. Without one, the scheduler would give the dead GPU to a
waiting pod at once, before the repairing pod has even been made. A cordon has no owner, so the record says whose it is.
"""

from __future__ import annotations

from msgspec.structs import replace

from gpu_health.controller.record import Record


def decide(record: Record, is_cordoned: bool) -> tuple[Record, bool]:
    """The record, and whether the node is to be cordoned."""
    if not (record.hold and record.hold.suspended_for):
        return replace(record, cordon=""), is_cordoned and record.cordon != "ours"
    if is_cordoned:
        return record, True
    # The GPU Operator uncordons nodes too, so this is no admin's word against the taint.
    if record.cordon:
        return replace(record, cordon="removed"), False
    return replace(record, cordon="ours"), True
