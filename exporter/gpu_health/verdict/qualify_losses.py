"""What the driver has given up on since a run of `qualify` began: one GPU, or the whole node."""

from __future__ import annotations

from gpu_health.model.facts import GPU_IS_LOST, RESET_REQUIRED, Facts, Gpu
from gpu_health.verdict import driver, fault_rules


def how_lost(gpu: Gpu, began: float) -> str:
    """As a clause; empty if it is not."""
    if gpu.trouble and gpu.trouble.kind == "error" and gpu.trouble.code == GPU_IS_LOST:
        return driver.describe(gpu.trouble)
    is_logged = any(fault_rules.describe_loss(fault) for fault in gpu.faults if fault.last_at >= began)
    return "the kernel log says so" if is_logged else ""


def why_reset(gpu: Gpu, began: float) -> str:
    """As a clause; empty if it needs none. A request for a reboot goes to every GPU, and so says nothing of this."""
    if gpu.trouble and gpu.trouble.kind == "error" and gpu.trouble.code == RESET_REQUIRED:
        return driver.describe(gpu.trouble)
    if any(fault.kind in ("reset_required", "reboot_required") for fault in gpu.faults if fault.last_at >= began):
        return "the kernel log says so"
    asked = _requests(gpu, began).get("reset")
    return f"the driver asks for {asked}" if asked else ""


def upset(address: str, before: Facts, facts: Facts, began: float) -> str:
    """What has happened beside that GPU, that gives healthy ones errors too. As a clause; empty if nothing has.

    A lost GPU or switch takes its NVLinks down, and after a fatal error nvidia-uvm refuses the work of every GPU.
    """
    gone = {gpu.key for gpu in before.gpus if how_lost(gpu, 0)}
    others = [gpu for gpu in facts.gpus if gpu.identity.address != address]
    if lost := next((gpu for gpu in others if gpu.key not in gone and how_lost(gpu, began)), None):
        return f"{lost.identity} was lost"
    if any(fault.kind == "sxid" and fault.last_at >= began for fault in facts.faults):
        return "an NVSwitch had a fatal error"
    is_logged = any(note.kind == "reboot_required" and note.at >= began for note in facts.notes)
    if others and (is_logged or any("reboot" in _requests(gpu, began) for gpu in facts.gpus)):
        return "the driver came to need a reboot, which any of the node's GPUs can cause"
    return ""


def _requests(gpu: Gpu, began: float) -> dict[str, str]:
    """By action. A GPU that had one before the run is not tested."""
    codes: list[float | None] = [driver.recovery_action(gpu.poll) if gpu.poll else None]
    codes += [fault.code for fault in gpu.faults if fault.kind == "recovery_action" and fault.last_at >= began]
    return dict(driver.RECOVERY_ACTIONS[code] for code in codes if code in driver.RECOVERY_ACTIONS)
