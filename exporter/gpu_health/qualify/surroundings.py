"""Records what a GPU's speeds depend on besides the card, so that only speeds from equal conditions are compared.

This module also moves a process to the CPUs near a card, so that the memory that the process pins is near the card too.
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
from gpu_health.verdict import link_rules

_ECC: dict[float | None, str] = {0: "off", 1: "on"}


def with_speed_factors(
    targets: Sequence[QualifyTarget], facts: Facts, sysfs: Path, in_job: bool
) -> list[QualifyTarget]:
    """Returns the targets with the factors that their speeds depend on. `targets` must be all that will be tested."""
    tested_uuids = {target.uuid for target in targets}
    # The speed of host copies can't be compared inside a job, because jobs share the PCIe switches and the host's
    # memory. It can't be compared in a virtual machine either, because the machine does not know which CPU socket has
    # its memory.
    host_is_steady = not (in_job or facts.machine.guest)
    result = []
    for target in targets:
        gpu, address = facts.gpu(target.gpu.address), target.gpu.address
        assert gpu and gpu.poll
        readings = gpu.poll.telemetry
        profiles = {mig.uuid: mig.profile for mig in gpu.poll.instances if mig.uuid in tested_uuids}
        setting = SpeedFactors(
            readings.get("gpu_power_limit_watts"),
            gpu.pci.slot_lanes if gpu.pci else None,
            gpu.pci.slot_generation if gpu.pci else None,
            profiles.get(target.instance, ""),
            " ".join(sorted(profiles.values())),
            facts.driver.version.partition(".")[0],
            _ECC.get(readings.get("gpu_ecc_enabled"), ""),
        )
        result.append(
            replace(
                target,
                setting=setting,
                nvlinks=readings.get("gpu_nvlinks:up"),
                is_on_switches=link_rules.is_on_switches(gpu, gpu.poll, facts) and bool(readings.get("gpu_nvlinks:up")),
                # Under WSL, Windows may move a part of the tested memory to the host.
                has_whole_bus=not (target.instance or facts.machine.wsl),
                is_vgpu=facts.machine.vgpu,
                has_card_to_itself=not (facts.machine.vgpu or (in_job and target.instance)),
                way_to_host=_links_above(address, sysfs) if host_is_steady and can_move_near(address, sysfs) else None,
            )
        )
    busy = busy_cards(facts, tested_uuids)
    return [with_busy_cards(target, busy) for target in result]


def busy_cards(facts: Facts, tested_uuids: Collection[str]) -> set[str]:
    """Returns the addresses of the cards that have, or may have, work other than the test of `tested_uuids`."""
    return {gpu.identity.address for gpu in facts.gpus if not _is_quiet(gpu, tested_uuids, facts.machine.masks_mig)}


def with_busy_cards(target: QualifyTarget, busy: Collection[str]) -> QualifyTarget:
    """Returns the target, with marks on the speeds that other work may have lowered, so that they are not compared.

    Work on any card affects the target's host copies. Work on the target's own card affects all of its speeds.
    """
    if not busy:
        return target
    is_alone = target.has_card_to_itself and target.gpu.address not in busy
    return replace(target, has_card_to_itself=is_alone, way_to_host=None)


def _is_quiet(gpu: Gpu, tested_uuids: Collection[str], masks_mig: bool) -> bool:
    """Says whether the card certainly has no work but the test.

    A GPU or MIG instance that NVML hides from this process may be in use by another container.
    """
    if not gpu.poll or gpu.hidden_instances or (masks_mig and gpu.poll.instances):
        return False
    others = {
        instance: usage
        for instance, usage in gpu.poll.targets().items()
        if (instance or gpu.identity.uuid) not in tested_uuids
    }
    return not any(
        usage.in_use or gpu.allocations.get(instance) or gpu.qualify_run(instance) for instance, usage in others.items()
    )


def _links_above(address: str, sysfs: Path) -> tuple[str, ...]:
    """Returns the greatest width and speed of each PCIe port between the card and the CPU.

    A switch's link to the CPU may be narrower than its slots.
    """
    ports = (sysfs / "bus/pci/devices" / address).resolve().parents
    links = (read_text(port / "max_link_width") + read_text(port / "max_link_speed") for port in ports)
    return tuple(filter(None, links))


def move_near(pid: int, pci_address: str, sysfs: Path) -> None:
    """Moves a process to the CPUs near a card, unless sysfs does not name them or this process may use none of them.

    A copy that crosses to the other CPU socket can be slower, and would make a healthy card look degraded.
    """
    with contextlib.suppress(OSError, ValueError):
        os.sched_setaffinity(pid, _allowed_cpus_near(pci_address, sysfs))


def can_move_near(pci_address: str, sysfs: Path) -> bool:
    """Returns False only if the CPUs near the card are known, and this process may use none of them."""
    with contextlib.suppress(ValueError):
        return bool(_allowed_cpus_near(pci_address, sysfs))
    return True


def _allowed_cpus_near(pci_address: str, sysfs: Path) -> set[int]:
    """Returns the CPUs near the card that this process may use. Raises ValueError if sysfs does not name them."""
    mask = int(read_text(sysfs / "bus/pci/devices" / pci_address / "local_cpus").replace(",", ""), 16)
    return {cpu for cpu in os.sched_getaffinity(0) if mask >> cpu & 1}
