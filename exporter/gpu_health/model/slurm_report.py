"""What the Slurm hooks have done with the node. The hooks write this report, and the daemon shows it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# Where a repair stands. "waiting" means that a reset or reboot is needed but may not start yet. "checking" means that
# a reset or reboot is over, and the node has still to show that its GPUs work.
RepairStage = Literal["waiting", "resetting", "rebooting", "checking", "gave_up"]


@dataclass(frozen=True)
class SlurmReport:
    """The hooks' report. Its times are Unix times, and the names of its fields are keys in a stored file."""

    written_at: float = 0.0
    drained_since: float | None = None  # None if the hooks have not drained the node
    waiting_since: float | None = None  # since when the drained node has waited for an admin
    # When a hook last found the node unfit, and left it in service because of `drain-limit`.
    over_limit_at: float | None = None
    is_dry_run: bool = False
    repair_stage: RepairStage | None = None  # None if the node has no repair
    # The last boot in which the hooks drained the node or saw that Slurm had not marked it DOWN. Empty if unknown.
    boot_id: str = ""
