"""What NVML's errors and answers mean."""

from __future__ import annotations

from gpu_health.model.facts import GPU_IS_LOST, RESET_REQUIRED, Facts, Gpu, Poll, Trouble
from gpu_health.model.policy import Policy
from gpu_health.model.reasons import Action

INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND = 2, 3, 4, 9, 12
NO_POWER, BLOCKED_BY_OS, VERSION_MISMATCH = 8, 17, 18
_NO_SUCH_CALL = (NOT_SUPPORTED, 13, 25, 26)  # or the library lacks its symbol or its version, or has dropped it
# These say that we can't reach a GPU, and nothing of the GPU itself.
_OUR_OWN = (*_NO_SUCH_CALL, NO_PERMISSION, DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND, BLOCKED_BY_OS, VERSION_MISMATCH)

OF_THE_HARDWARE = (NO_POWER, 11, 14)  # power, an interrupt, the InfoROM: no sandbox gives these
GRAVE = (GPU_IS_LOST, RESET_REQUIRED)  # these speak of one GPU, whichever call gives them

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

BUS_RESET = 6  # a recovery action that `nvidia-smi -r` alone doesn't satisfy
# The recovery actions that ask for a reset or reboot. Others, such as draining peer traffic, do not.
RECOVERY_ACTIONS: dict[float | None, tuple[Action, str]] = {
    1: ("reset", "a GPU reset"),
    2: ("reboot", "a reboot of the node"),
    4: ("reset", "a drain, then a GPU reset"),
    BUS_RESET: ("reset", "a bus reset"),
    7: ("reboot", "a reboot of the system"),
}


def describe(trouble: Trouble) -> str:
    meaning = f" ({_ERRORS[trouble.code]})" if trouble.code in _ERRORS else ""
    return f"{trouble.call} gives NVML error {trouble.code}{meaning}"


def established(trouble: Trouble | None, policy: Policy, now: float) -> Trouble | None:
    """A first call that is slow is no hang yet."""
    if trouble and trouble.starting and now - trouble.since < policy.first_call_timeout:
        return None
    return trouble


def may_be_dead(trouble: Trouble | None) -> bool:
    """Whether this is an error that a dead GPU gives, and that doesn't say so by itself."""
    return trouble is not None and trouble.kind == "error" and trouble.code not in (*GRAVE, *_OUR_OWN)


def trusted_poll(gpu: Gpu, facts: Facts, policy: Policy, now: float) -> Poll | None:
    """The poll to judge by: the last one, unless it is stale or NVML has failed since."""
    if not gpu.poll or facts.paused or established(gpu.trouble or facts.driver.trouble, policy, now):
        return None
    return gpu.poll if now - gpu.poll.at <= policy.stale_after else None


def a_neighbour_answers(gpu: Gpu, facts: Facts, policy: Policy, now: float) -> bool:
    """Whether NVML still reaches another GPU, if only to say that it needs a reset."""
    return any(
        trusted_poll(other, facts, policy, now) or (other.trouble and other.trouble.code == RESET_REQUIRED)
        for other in facts.gpus
        if other.key != gpu.key
    )


def is_off_the_fabric(poll: Poll) -> bool:
    return poll.telemetry.get("gpu_fabric_ready") == 0


def has_one_gpu(facts: Facts) -> bool:
    """Also in a job or container that has one GPU of many. Work there needs no fabric, and CUDA may start without."""
    return max(len(facts.gpus), facts.driver.count or 0) == 1


def recovery_action(poll: Poll) -> float | None:
    """None where the driver can't say, as before 570 and under gVisor."""
    return poll.telemetry.get("gpu_recovery_action")
