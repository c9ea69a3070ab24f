"""Notes what a GPU's speeds depend on besides the card, so that only speeds from the same conditions are compared.

It also moves a process to the CPUs beside a card, so that the memory that the process pins is beside the card too.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from gpu_health.common.files import read_text
from gpu_health.model.facts import Facts, Gpu
from gpu_health.model.qualification import SpeedFactors
from gpu_health.qualify.model import QualifyTarget

_ECC: dict[float | None, str] = {0: "off", 1: "on"}


def described(trials: Sequence[QualifyTarget], facts: Facts, sysfs: Path, in_job: bool) -> list[QualifyTarget]:
    """`trials` are all that will be tested."""
    ours = {trial.uuid for trial in trials}
    # Jobs share the PCIe switches and the host's memory, and a guest doesn't know where that memory is.
    host_is_steady = not (in_job or facts.machine.guest)
    result = []
    for trial in trials:
        gpu, address = facts.gpu(trial.gpu.address), trial.gpu.address
        assert gpu and gpu.poll
        readings = gpu.poll.telemetry
        profiles = {mig.uuid: mig.profile for mig in gpu.poll.instances if mig.uuid in ours}
        setting = SpeedFactors(
            readings.get("gpu_power_limit_watts"),
            gpu.pci.slot_lanes if gpu.pci else None,
            gpu.pci.slot_generation if gpu.pci else None,
            profiles.get(trial.instance, ""),
            " ".join(sorted(profiles.values())),
            facts.driver.version.partition(".")[0],
            _ECC.get(readings.get("gpu_ecc_enabled"), ""),
        )
        result.append(
            replace(
                trial,
                setting=setting,
                nvlinks=readings.get("gpu_nvlinks:up"),
                is_vgpu=facts.machine.vgpu,
                has_card_to_itself=not (facts.machine.vgpu or (in_job and trial.instance)),
                way_to_host=_links_above(address, sysfs) if host_is_steady and can_move_near(address, sysfs) else None,
            )
        )
    busy = busy_cards(facts, ours)
    return [beside(trial, busy) for trial in result]


def busy_cards(facts: Facts, ours: Collection[str]) -> set[str]:
    """The addresses of those that have, or may have, work other than the test of `ours`."""
    return {gpu.identity.address for gpu in facts.gpus if not _is_quiet(gpu, ours, facts.machine.masks_mig)}


def beside(trial: QualifyTarget, busy: Collection[str]) -> QualifyTarget:
    """With the speeds left out of comparisons that the work on those cards may have held down."""
    if not busy:
        return trial
    is_alone = trial.has_card_to_itself and trial.gpu.address not in busy
    return replace(trial, has_card_to_itself=is_alone, way_to_host=None)


def _is_quiet(gpu: Gpu, ours: Collection[str], masks_mig: bool) -> bool:
    """A GPU or MIG instance that NVML doesn't show us may be another container's."""
    if not gpu.poll or gpu.hidden_instances or (masks_mig and gpu.poll.instances):
        return False
    others = {
        target: usage for target, usage in gpu.poll.targets().items() if (target or gpu.identity.uuid) not in ours
    }
    return not any(
        usage.in_use or gpu.allocations.get(target) or gpu.qualify_run(target) for target, usage in others.items()
    )


def _links_above(address: str, sysfs: Path) -> tuple[str, ...]:
    """The widest and fastest that each port can be. A switch's link to the CPU may be narrower than its slots."""
    ports = (sysfs / "bus/pci/devices" / address).resolve().parents
    links = (read_text(port / "max_link_width") + read_text(port / "max_link_speed") for port in ports)
    return tuple(filter(None, links))


def move_near(pid: int, pci_address: str, sysfs: Path) -> None:
    """A copy that crosses to the other socket can be slower, and would make a healthy card look degraded.

    It stays where it is if sysfs doesn't say, or if none of those CPUs is ours to use.
    """
    with contextlib.suppress(OSError, ValueError):
        os.sched_setaffinity(pid, _ours_near(pci_address, sysfs))


def can_move_near(pci_address: str, sysfs: Path) -> bool:
    """False only if the card's CPUs are known, and none is ours."""
    with contextlib.suppress(ValueError):
        return bool(_ours_near(pci_address, sysfs))
    return True


def _ours_near(pci_address: str, sysfs: Path) -> set[int]:
    """Raises ValueError if sysfs doesn't say."""
    mask = int(read_text(sysfs / "bus/pci/devices" / pci_address / "local_cpus").replace(",", ""), 16)
    return {cpu for cpu in os.sched_getaffinity(0) if mask >> cpu & 1}
