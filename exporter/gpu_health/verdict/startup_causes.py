"""Which cards on the PCI bus a working driver has left alone on purpose. Those are not lost; they are not ours.

Picks, from the kernel's lines and the PCI bus, why the driver or a GPU never came up.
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

_ONE_ATTEMPT = 10.0  # seconds within which lines tell of the same attempt to load or start


class Cause(NamedTuple):
    says: str
    steps: tuple[Step, ...]
    action: Action


class _Evidence(NamedTuple):
    row: KernelCause
    note: KernelRecord


def of_gpu(gpu: Gpu, facts: Facts) -> Cause | None:
    """For a GPU that NVML doesn't list, or only gives errors for."""
    if gpu.pci and gpu.pci.driver not in ("nvidia", ""):
        return _other_driver(gpu.pci.driver)
    since = _last_worked(gpu, facts)
    notes = [note for note in facts.notes if note.at >= since]
    evidence = [found for found in _evidence(notes, "boot", "probe", "start") if _is_about(found, gpu, facts)]
    if not evidence and gpu.pci and not gpu.identity.uuid and facts.excluded_gpus >= len(facts.gpus):
        return _filled(KERNEL_CAUSES[EXCLUDED], "", facts.machine)  # the driver usually logs nothing about it
    return _best(evidence, facts.machine)


def of_driver(facts: Facts) -> Cause | None:
    """For a kernel module that isn't loaded."""
    addresses = {gpu.identity.address for gpu in facts.gpus}
    has_worked = any(gpu.identity.uuid for gpu in facts.gpus)
    notes = [note for note in facts.notes if note.at > facts.driver_loaded_at or not has_worked]
    # The kernel's lines about address space are about any device, and the driver's only about GPUs.
    evidence = [
        found
        for found in _evidence(notes, "boot", "module", "probe", "start")
        if found.note.address in addresses or found.row.stage != "boot"
    ]
    logged = _likeliest(evidence)
    holder = next((gpu.pci.driver for gpu in facts.gpus if gpu.pci and gpu.pci.driver not in ("nvidia", "")), None)
    # nouveau often steps in only because the nvidia module was refused, so any other cause comes first.
    if holder and (not logged or logged.row.name == "other_driver"):
        return _other_driver(holder)
    return _best(evidence, facts.machine)


def of_stage(stage: Stage, facts: Facts) -> Cause | None:
    return _best(_evidence(facts.notes, stage), facts.machine)


def of_unseen_gpu(facts: Facts) -> tuple[str, Cause] | None:
    """The address and cause of a GPU that isn't ours, as inside a job, and that failed to start when we opened NVML."""
    ours = {"", *(gpu.identity.address for gpu in facts.gpus)}
    since = (facts.driver.opened_at or 0) - _ONE_ATTEMPT
    notes = [note for note in facts.notes if note.address not in ours and note.at >= since]
    for address in dict.fromkeys(note.address for note in notes):
        if cause := _best(_evidence([note for note in notes if note.address == address], "start"), facts.machine):
            return address, cause
    return None


def failed_start(gpu: Gpu, facts: Facts) -> KernelRecord | None:
    return next((note for note in facts.notes if (note.kind, note.address) == ("init_failed", gpu.key)), None)


def of_failed_gpu(gpu: Gpu, facts: Facts) -> Cause | None:
    """Only for one that the driver tried to use, and named. A card that it leaves alone on purpose has not failed."""
    rows = (KERNEL_CAUSES.get(note.kind) for note in facts.notes if note.address == gpu.key)
    if not (failed_start(gpu, facts) or any(row and row.stage != "boot" and not row.declines for row in rows)):
        return None
    return of_gpu(gpu, facts) or Cause("The kernel log doesn't say why.", (fixes.READ_KERNEL_LOG,), "investigate")


def is_known_to_be_sick(gpu: Gpu, facts: Facts) -> bool:
    """Whether the driver has it and it fails. One that NVML merely doesn't list may be another container's."""
    if gpu.identity.uuid or gpu.faults or not (gpu.trouble and gpu.trouble.kind == "unlisted"):
        return True
    is_bound = gpu.pci is not None and gpu.pci.driver == "nvidia"
    return is_bound and bool(failed_start(gpu, facts) or of_gpu(gpu, facts))


def _other_driver(name: str) -> Cause:
    name = printable(name, 40)
    return Cause(
        f"The {name} driver holds the card, so NVIDIA's can't.",
        (Step(f"Unless that is intended, blacklist {name}, then rebuild the initramfs and reboot"),),
        "configure",
    )


def _last_worked(gpu: Gpu, facts: Facts) -> float:
    """A line from before then, such as one from the initramfs, is not why the GPU fails now."""
    times = [proof.at for proof in gpu.proofs.values()]
    if gpu.poll:
        times.append(gpu.poll.at)
    if gpu.identity.uuid:
        times.append(facts.first_start)
    return max(times, default=float("-inf"))


def _evidence(notes: Sequence[KernelRecord], *stages: Stage) -> list[_Evidence]:
    """In the table's order."""
    return [
        _Evidence(row, note)
        for row in KERNEL_CAUSES.values()
        if row.stage in stages
        for note in notes
        if note.kind == row.name
        or (row.init_code and note.kind == "init_failed" and re.match(row.init_code, note.detail))
    ]


def _is_about(found: _Evidence, gpu: Gpu, facts: Facts) -> bool:
    """A line without an address is about a GPU that failed at that stage."""
    if found.note.address:
        return found.note.address == gpu.identity.address
    if found.row.stage == "start":
        failed = failed_start(gpu, facts) or facts.last_kernel_event.get("init_failed")
        is_its_own = failed is not None and failed.address in ("", gpu.identity.address)
        if failed is None or not is_its_own:
            return False
        return found.row.logged_once or abs(failed.at - found.note.at) <= _ONE_ATTEMPT
    if found.row.declines and facts.driver.count:  # then the card that was declined is not among ours
        return False
    return gpu.pci is not None and not gpu.pci.driver


def _best(evidence: Iterable[_Evidence], machine: Machine) -> Cause | None:
    found = _likeliest(evidence)
    return _filled(found.row, found.note.detail, machine) if found else None


def _likeliest(evidence: Iterable[_Evidence]) -> _Evidence | None:
    """An earlier attempt's cause may have been put right since, unless it is one that is logged only once."""
    evidence = list(evidence)
    newest = max((found.note.at for found in evidence), default=0)
    return next((found for found in evidence if newest - found.note.at <= _ONE_ATTEMPT or found.row.logged_once), None)


def _filled(row: KernelCause, detail: str, machine: Machine) -> Cause:
    steps = row.guest_steps if machine.guest and row.guest_steps else row.steps
    steps = tuple(step.with_text(step.text.format(detail=detail)) for step in steps)
    if row.action == "reboot":
        steps += (fixes.POWER_CYCLE,)
    return Cause(row.says.format(detail=detail), steps, row.action)


_DECLINED = {name for name, cause in KERNEL_CAUSES.items() if cause.declines}


def declined(
    unlisted: Sequence[PciDevice], working: Sequence[PciDevice], notes: Collection[KernelRecord], excluded: int
) -> set[str]:
    """Of the cards that NVML has never listed. `excluded` is how many the module's parameters hide."""
    if not working:  # then the cards that the driver declines are the node's GPUs, and that is the news
        return set()
    named = {note.address for note in notes if note.kind in _DECLINED}
    failed = {note.address for note in notes if note.kind not in _DECLINED}
    unexplained = [card for card in unlisted if card.address not in named | failed]
    unbound = [card for card in unexplained if card.driver != "nvidia"]
    # The line about a legacy card has no address, and by now it may have left the kernel's log.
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
