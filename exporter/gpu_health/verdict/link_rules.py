"""Finds the conditions of a GPU's links: PCIe, NVLink and the NVSwitch fabric."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from gpu_health.common.text import counted
from gpu_health.model.facts import Facts, Gpu, Poll
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict import cuda_causes, cuda_rules, driver, fixes, probe_safety, trends

# The keys of `Gpu.best`, as the state file has them.
BEST_LANES, BEST_LINKS = "pcie_lanes_when_awake", "gpu_nvlinks:up"
_FABRIC_STATES: dict[float | None, str] = {1: "has not started", 2: "is still in progress"}
# The recovery actions that need no reset. Until such an action is done, only traffic between GPUs is blocked.
_FABRIC_RECOVERIES: dict[float | None, tuple[str, Step]] = {
    3: (
        "After an NVLink error, the driver asks to stop the traffic between this GPU and other GPUs.",
        Step("End the jobs that use this GPU together with other GPUs. The driver then says whether a reset is needed"),
    ),
    5: (
        "The driver asks that the IMEX domain be recovered. Until then, jobs can't share GPU memory between nodes.",
        Step("Look for the cause in the log of the nvidia-imex daemon, then recover the IMEX domain"),
    ),
}


def conditions(gpu: Gpu, poll: Poll, neighbours: Sequence[Poll], facts: Facts, policy: Policy) -> Iterator[Condition]:
    """Yields the conditions of a GPU's links. `neighbours` are the polls of the other GPUs of the same model."""
    identity = gpu.identity
    if found := _off_the_fabric(gpu, poll, facts, policy) or _limited_fabric(gpu, poll):
        yield found
    if message := _too_few_lanes(gpu, poll, neighbours) or _too_low_a_generation(gpu, poll, neighbours):
        yield condition(
            "pcie_degraded",
            message,
            Step(
                "Compare the link's capability with its current state",
                f"lspci -vv -s {identity.address} | grep Lnk",
                needs_root=True,
                needs_shell=True,
            ),
            Step("Power-cycle the node, and reseat the card if that doesn't help", repair="hands_on"),
        )
    if message := _too_few_nvlinks(gpu, poll, neighbours, facts, policy):
        yield condition("nvlink_down", message, _list_links(gpu), fixes.reset(identity))


def is_on_switches(gpu: Gpu, poll: Poll, facts: Facts) -> bool:
    """Says whether the GPU's NVLinks are known to go to NVSwitches."""
    return "gpu_fabric_state" in poll.telemetry or (facts.has_nvswitch and "PCIe" not in gpu.identity.name)


def _list_links(gpu: Gpu) -> Step:
    return Step("See which links are down", f"nvidia-smi nvlink -s -i {fixes.name(gpu.identity)}", "gpu")


def _off_the_fabric(gpu: Gpu, poll: Poll, facts: Facts, policy: Policy) -> Condition | None:
    if not driver.is_off_the_fabric(poll):
        return None
    progress = _FABRIC_STATES.get(poll.telemetry.get("gpu_fabric_state"), "has failed, or the fabric is unhealthy")
    says, steps, action = cuda_causes.explain(cuda_causes.FABRIC_NOT_READY, facts, gpu.identity)
    message = f"The GPU's registration with the NVSwitch fabric {progress}."
    if not driver.has_one_gpu(facts) or _cuda_waits_for_the_fabric(gpu, policy):
        return condition("fabric_not_ready", f"{message} {says}", *steps, action=action)
    if facts.machine.rack_scale:  # the GPU's peers are in other nodes
        return condition("fabric_degraded", f"{message} Jobs that span nodes can't use NVLink. {says}", *steps)
    return None


def _cuda_waits_for_the_fabric(gpu: Gpu, policy: Policy) -> bool:
    """Says whether the GPU's probes keep failing with the error "system not ready".

    Any other error has its own cause. The fabric status must not hide that cause, because healthy GPUs can give the
    same status.
    """
    failures = (record.failure for record in gpu.probes.values() if cuda_rules.is_confirmed(record, policy))
    return any(failure and failure.code == probe_safety.SYSTEM_NOT_READY for failure in failures)


def _limited_fabric(gpu: Gpu, poll: Poll) -> Condition | None:
    if recovery := _FABRIC_RECOVERIES.get(driver.recovery_action(poll)):
        return condition("fabric_degraded", *recovery)
    if not poll.telemetry.get("gpu_fabric_limited") or driver.is_off_the_fabric(poll):
        return None
    message = "The NVSwitch fabric has limited capacity for this GPU, so jobs that span GPUs are slower."
    repair = Step("Repair the switch or link that is down", repair="hands_on")
    return condition("fabric_degraded", message, _list_links(gpu), repair)


def _too_few_lanes(gpu: Gpu, poll: Poll, neighbours: Sequence[Poll]) -> str | None:
    if not (lanes := poll.trend.lanes):
        return None
    start = f"The PCIe link has {counted(lanes, 'lane')}, but"
    if lanes < (best := gpu.best.get(BEST_LANES, 0)):
        return f"{start} it had {best:.0f} earlier."
    neighbours_best = max((neighbour.trend.lanes or 0 for neighbour in neighbours), default=0)
    slot = (gpu.pci and gpu.pci.slot_lanes) or math.inf
    card = poll.telemetry.get("gpu_pcie_link_max_width", math.inf)
    return (
        f"{start} a GPU of the same model has {neighbours_best:.0f}."
        if lanes < min(neighbours_best, slot, card)
        else None
    )


def _too_low_a_generation(gpu: Gpu, poll: Poll, neighbours: Sequence[Poll]) -> str | None:
    """Returns a message if the PCIe link runs at a lower generation than those of the GPU's neighbours.

    Only GPUs under load are compared, because an idle link slows down to save power.
    """
    generation = poll.trend.generation
    if not generation or poll.trend.loaded < trends.LASTING:
        return None
    neighbours_best = max((neighbour.trend.generation for neighbour in neighbours if neighbour.trend.loaded), default=0)
    slot = (gpu.pci and gpu.pci.slot_generation) or math.inf
    if generation >= min(neighbours_best, slot, poll.telemetry.get("gpu_pcie_link_max_generation", math.inf)):
        return None
    return (
        f"Under load the PCIe link stays at generation {generation:.0f}, "
        f"but a GPU of the same model runs at {neighbours_best:.0f}."
    )


def _too_few_nvlinks(gpu: Gpu, poll: Poll, neighbours: Sequence[Poll], facts: Facts, policy: Policy) -> str | None:
    up = poll.telemetry.get("gpu_nvlinks:up", 0 if policy.expect_nvlinks else None)
    if up is None or poll.mig:  # MIG turns the links off
        return None
    start = f"The GPU has {counted(up, 'NVLink')} up, but"
    if up < (policy.expect_nvlinks or 0):
        return f"{start} {policy.expect_nvlinks} {'is' if policy.expect_nvlinks == 1 else 'are'} expected."
    if up < (best := gpu.best.get(BEST_LINKS, 0)):
        return f"{start} it had {best:.0f} earlier."
    if not (up or is_on_switches(gpu, poll, facts)):  # a card that has no NVLink bridge fitted has no links up
        return None
    if up < (
        neighbours_best := max((neighbour.telemetry.get("gpu_nvlinks:up", 0) for neighbour in neighbours), default=0)
    ):
        return f"{start} a GPU of the same model has {neighbours_best:.0f}."
    # A virtual machine that is given only one GPU of a board has no links up, so a GPU without neighbours is fine.
    return (
        f"{start} a GPU on an NVSwitch board should have working links."
        if not up and neighbours and policy.expect_nvlinks != 0
        else None
    )
