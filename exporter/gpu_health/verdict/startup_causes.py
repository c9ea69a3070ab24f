"""Finds out, from the kernel log and the PCI bus, why the driver or a GPU never started.

It also finds the cards that a working driver ignores on purpose. Such cards are not lost, and are not monitored.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gpu_health.common.text import printable
from gpu_health.model.facts import Facts, Gpu, KernelRecord, Machine, PciDevice
from gpu_health.model.kernel_causes import EXCLUDED, KERNEL_CAUSES, KernelCause, Stage
from gpu_health.model.reasons import Action
from gpu_health.model.verdicts import Step
from gpu_health.verdict import fixes

_ONE_ATTEMPT = 10.0  # lines within this many seconds belong to the same attempt to load or start
_DECLINED = {name for name, cause in KERNEL_CAUSES.items() if cause.declines}


class Cause(NamedTuple):
    """The explanation of a failure, with the steps and the action that fix it."""

    says: str
    steps: tuple[Step, ...]
    action: Action


class _Evidence(NamedTuple):
    """A kernel record, and the row of the table of causes that it matches."""

    row: KernelCause
    note: KernelRecord


def of_gpu(gpu: Gpu, facts: Facts) -> Cause | None:
    """Returns why a GPU did not start, for a GPU that NVML doesn't list or only gives errors for."""
    if gpu.pci and gpu.pci.driver not in ("nvidia", ""):
        return _other_driver(gpu.pci.driver)
    since = _last_worked(gpu, facts)
    notes = [note for note in facts.notes if note.at >= since]
    evidence = [found for found in _evidence(notes, "boot", "probe", "start") if _is_about(found, gpu, facts)]
    if not evidence and gpu.pci and not gpu.identity.uuid and facts.excluded_gpus >= len(facts.gpus):
        # The driver usually logs nothing about an excluded GPU.
        return _cause_from_row(KERNEL_CAUSES[EXCLUDED], "", facts.machine)
    return _likeliest_cause(evidence, facts.machine)


def of_driver(facts: Facts) -> Cause | None:
    """Returns why the kernel module is not loaded, if the kernel log or the PCI bus shows the cause."""
    addresses = {gpu.identity.address for gpu in facts.gpus}
    has_worked = any(gpu.identity.uuid for gpu in facts.gpus)
    notes = [note for note in facts.notes if note.at > facts.driver_loaded_at or not has_worked]
    # The kernel's lines about address space can be about any device, so they need a GPU's address. The driver's lines
    # are always about GPUs.
    evidence = [
        found
        for found in _evidence(notes, "boot", "module", "probe", "start")
        if found.note.address in addresses or found.row.stage != "boot"
    ]
    logged = _likeliest(evidence)
    other_driver_name = next(
        (gpu.pci.driver for gpu in facts.gpus if gpu.pci and gpu.pci.driver not in ("nvidia", "")), None
    )
    # nouveau often takes a card only because the nvidia module was refused, so any other cause is preferred.
    if other_driver_name and (not logged or logged.row.name == "other_driver"):
        return _other_driver(other_driver_name)
    return _likeliest_cause(evidence, facts.machine)


def of_stage(stage: Stage, facts: Facts) -> Cause | None:
    """Returns the likeliest cause that the kernel log shows for one stage of the start."""
    return _likeliest_cause(_evidence(facts.notes, stage), facts.machine)


def of_unseen_gpu(facts: Facts) -> tuple[str, Cause] | None:
    """Returns the address and cause of a GPU that failed to start when this process opened NVML.

    Only GPUs that this process can't see count, such as the node's other GPUs from inside a job.
    """
    visible = {"", *(gpu.identity.address for gpu in facts.gpus)}
    since = (facts.driver.opened_at or 0) - _ONE_ATTEMPT
    notes = [note for note in facts.notes if note.address not in visible and note.at >= since]
    for address in dict.fromkeys(note.address for note in notes):
        if cause := _likeliest_cause(
            _evidence([note for note in notes if note.address == address], "start"), facts.machine
        ):
            return address, cause
    return None


def failed_start(gpu: Gpu, facts: Facts) -> KernelRecord | None:
    """Returns the GPU's "RmInitAdapter failed" record, if the kernel log has one."""
    return next((note for note in facts.notes if (note.kind, note.address) == ("init_failed", gpu.key)), None)


def of_failed_gpu(gpu: Gpu, facts: Facts) -> Cause | None:
    """Returns why a GPU failed, if the driver tried to use the GPU and named it in the kernel log.

    A card that the driver ignores on purpose has not failed.
    """
    rows = (KERNEL_CAUSES.get(note.kind) for note in facts.notes if note.address == gpu.key)
    if not (failed_start(gpu, facts) or any(row and row.stage != "boot" and not row.declines for row in rows)):
        return None
    return of_gpu(gpu, facts) or Cause("The kernel log doesn't say why.", (fixes.READ_KERNEL_LOG,), "investigate")


def is_known_to_be_broken(gpu: Gpu, facts: Facts) -> bool:
    """Says whether a GPU that has a problem is known to be broken, and not just hidden.

    A GPU that NVML merely doesn't list may belong to another container.
    """
    if gpu.identity.uuid or gpu.faults or not (gpu.trouble and gpu.trouble.kind == "unlisted"):
        return True
    is_bound = gpu.pci is not None and gpu.pci.driver == "nvidia"
    return is_bound and bool(failed_start(gpu, facts) or of_gpu(gpu, facts))


def _other_driver(name: str) -> Cause:
    name = printable(name, 40)
    return Cause(
        f"The {name} driver has taken the card, so NVIDIA's driver can't use it.",
        (Step(f"Unless that is intended, blacklist {name}, then rebuild the initramfs and reboot"),),
        "configure",
    )


def _last_worked(gpu: Gpu, facts: Facts) -> float:
    """Returns when the GPU was last known to work.

    An older kernel line, such as one from the initramfs, does not explain why the GPU fails now.
    """
    times = [proof.at for proof in gpu.proofs.values()]
    if gpu.poll:
        times.append(gpu.poll.at)
    if gpu.identity.uuid:
        times.append(facts.first_start)
    return max(times, default=float("-inf"))


def _evidence(notes: Sequence[KernelRecord], *stages: Stage) -> list[_Evidence]:
    """Returns the records that match a known cause in the given stages, in the order of the table of causes."""
    return [
        _Evidence(row, note)
        for row in KERNEL_CAUSES.values()
        if row.stage in stages
        for note in notes
        if note.kind == row.name
        or (row.init_code and note.kind == "init_failed" and re.match(row.init_code, note.detail))
    ]


def _is_about(found: _Evidence, gpu: Gpu, facts: Facts) -> bool:
    """Says whether the evidence is about this GPU.

    A line without an address is taken to be about any GPU that failed at the line's stage.
    """
    if found.note.address:
        return found.note.address == gpu.identity.address
    if found.row.stage == "start":
        failed = failed_start(gpu, facts) or facts.last_kernel_event.get("init_failed")
        is_its_own = failed is not None and failed.address in ("", gpu.identity.address)
        if failed is None or not is_its_own:
            return False
        return found.row.logged_once or abs(failed.at - found.note.at) <= _ONE_ATTEMPT
    if found.row.declines and facts.driver.count:  # the driver works, so the ignored card is not a monitored GPU
        return False
    return gpu.pci is not None and not gpu.pci.driver


def _likeliest_cause(evidence: Iterable[_Evidence], machine: Machine) -> Cause | None:
    found = _likeliest(evidence)
    return _cause_from_row(found.row, found.note.detail, machine) if found else None


def _likeliest(evidence: Iterable[_Evidence]) -> _Evidence | None:
    """Returns the first evidence from the latest attempt.

    Evidence from an earlier attempt is ignored, because its cause may have been fixed since. The exception is a cause
    that the kernel logs only once.
    """
    evidence = list(evidence)
    newest = max((found.note.at for found in evidence), default=0)
    return next((found for found in evidence if newest - found.note.at <= _ONE_ATTEMPT or found.row.logged_once), None)


def _cause_from_row(row: KernelCause, detail: str, machine: Machine) -> Cause:
    steps = row.guest_steps if machine.guest and row.guest_steps else row.steps
    steps = tuple(step.with_text(step.text.format(detail=detail)) for step in steps)
    if row.action == "reboot":
        steps += (fixes.POWER_CYCLE,)
    return Cause(row.says.format(detail=detail), steps, row.action)


def declined(
    unlisted: Sequence[PciDevice], working: Sequence[PciDevice], notes: Collection[KernelRecord], excluded: int
) -> set[str]:
    """Returns the addresses of the cards that a working driver ignores on purpose.

    `unlisted` are the cards that NVML has never listed. `excluded` is how many cards the module's parameters hide.
    """
    if not working:  # the ignored cards are then the node's only GPUs, so they must be reported
        return set()
    named = {note.address for note in notes if note.kind in _DECLINED}
    failed = {note.address for note in notes if note.kind not in _DECLINED}
    unexplained = [card for card in unlisted if card.address not in named | failed]
    unbound = [card for card in unexplained if card.driver != "nvidia"]
    # The line about a legacy card has no address, and the kernel log may no longer contain it.
    models = {card.model for card in working}
    found = [card for card in unbound if card.is_vga and card.model not in models]
    if any(note.kind == "legacy" for note in notes):
        kinds = {(card.model, card.is_vga) for card in working}
        found = [card for card in unbound if (card.model, card.is_vga) not in kinds] or (
            unbound if len(unbound) == 1 else []
        )
    hidden = [card for card in unexplained if card.driver == "nvidia"]
    if len(hidden) <= excluded:
        found += hidden
    return {card.address for card in unlisted if card.address in named} | {card.address for card in found}
