"""Interprets NVML's errors and answers."""

from __future__ import annotations

from gpu_health.model.facts import GPU_IS_LOST, RESET_REQUIRED, Facts, Gpu, Poll, Trouble
from gpu_health.model.policy import Policy
from gpu_health.model.reasons import Action

INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND = 2, 3, 4, 9, 12
NO_POWER, BLOCKED_BY_OS, VERSION_MISMATCH = 8, 17, 18
# 13, 25 and 26 mean that the library lacks the function, lacks this version of it, or has dropped it.
_NO_SUCH_CALL = (NOT_SUPPORTED, 13, 25, 26)
# These errors say that the exporter can't reach a GPU. They say nothing about the GPU's health.
_ACCESS_ERRORS = (*_NO_SUCH_CALL, NO_PERMISSION, DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND, BLOCKED_BY_OS, VERSION_MISMATCH)

OF_THE_HARDWARE = (NO_POWER, 11, 14)  # errors of power, interrupts and the InfoROM, which no sandbox can cause
GRAVE = (GPU_IS_LOST, RESET_REQUIRED)  # errors that always mean a broken GPU, whichever call gives them

_ERRORS = {
    1: "not initialised",
    2: "invalid argument",
    3: "not supported",
    4: "no permission",
    6: "not found",
    8: "a power cable is loose",
    9: "the driver is not loaded",
    10: "timeout",
    11: "interrupt problem",
    12: "library not found",
    13: "function not found",
    14: "damaged InfoROM",
    15: "the GPU is lost",
    16: "the GPU needs a reset",
    17: "blocked by the operating system",
    18: "library and driver differ",
    19: "in use",
    20: "not enough memory",
    21: "no data",
    23: "not enough resources",
    25: "this version of the call is not supported",
    26: "the call is no longer offered",
    27: "not ready",
    28: "no GPU found",
    29: "not possible in the present state",
    999: "unknown error",
}

BUS_RESET = 6  # the recovery action that needs more than a plain `nvidia-smi -r`
# The recovery actions that ask for a reset or reboot. Others, such as draining peer traffic, do not.
RECOVERY_ACTIONS: dict[float | None, tuple[Action, str]] = {
    1: ("reset", "a GPU reset"),
    2: ("reboot", "a reboot of the node"),
    4: ("reset", "a GPU reset after the GPU's work is drained"),
    BUS_RESET: ("reset", "a bus reset"),
    7: ("reboot", "a reboot of the system"),
}


def describe(trouble: Trouble) -> str:
    """Describes an NVML error, as a part of a sentence."""
    meaning = f" ({_ERRORS[trouble.code]})" if trouble.code in _ERRORS else ""
    return f"{trouble.call} gives NVML error {trouble.code}{meaning}"


def established(trouble: Trouble | None, policy: Policy, now: float) -> Trouble | None:
    """Returns the trouble if it counts already, and otherwise None.

    NVML's first calls get a longer timeout, so a slow first call does not count until that timeout has passed.
    """
    if trouble and trouble.starting and now - trouble.since < policy.first_call_timeout:
        return None
    return trouble


def may_be_dead(trouble: Trouble | None) -> bool:
    """Says whether the trouble is an unspecific error, which a dead GPU may give but which has other causes too."""
    return trouble is not None and trouble.kind == "error" and trouble.code not in (*GRAVE, *_ACCESS_ERRORS)


def trusted_poll(gpu: Gpu, facts: Facts, policy: Policy, now: float) -> Poll | None:
    """Returns the GPU's last poll, or None if the poll is stale, NVML has failed since, or the exporter is paused."""
    if not gpu.poll or facts.paused or established(gpu.trouble or facts.driver.trouble, policy, now):
        return None
    return gpu.poll if now - gpu.poll.at <= policy.stale_after else None


def a_neighbour_answers(gpu: Gpu, facts: Facts, policy: Policy, now: float) -> bool:
    """Says whether NVML still reaches another GPU. The answer "needs a reset" counts too."""
    return any(
        trusted_poll(other, facts, policy, now) or (other.trouble and other.trouble.code == RESET_REQUIRED)
        for other in facts.gpus
        if other.key != gpu.key
    )


def is_off_the_fabric(poll: Poll) -> bool:
    return poll.telemetry.get("gpu_fabric_ready") == 0


def has_one_gpu(facts: Facts) -> bool:
    """Says whether this process sees exactly one GPU, as in a job or container that was given one of many.

    Work on one GPU needs no fabric, and CUDA may start without the fabric.
    """
    return max(len(facts.gpus), facts.driver.count or 0) == 1


def recovery_action(poll: Poll) -> float | None:
    """Returns the recovery action that the driver asks for. It is None before driver 570 and under gVisor."""
    return poll.telemetry.get("gpu_recovery_action")
