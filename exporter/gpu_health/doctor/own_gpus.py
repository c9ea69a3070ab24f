"""Decides which of the node's GPUs belong to this process: those that CUDA shows, and those that it should show."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpu_health.doctor.observations import Environment
from gpu_health.model.facts import Facts, Gpu, Identity, ProbeFailure, Trouble
from gpu_health.model.verdicts import Condition, condition
from gpu_health.verdict import cuda_causes, cuda_mask, probe_safety, startup_causes
from gpu_health.verdict.cuda_mask import Mask


def read_mask(facts: Facts, seen: Environment) -> Mask | None:
    """Parses CUDA_VISIBLE_DEVICES, and corrects the result if CUDA shows fewer devices than the variable names."""
    if seen.mask is None:
        return None
    mask = cuda_mask.read(seen.mask, facts)
    shown, are_plain_and_working = (
        len(seen.devices),
        all(gpu.poll and not (gpu.trouble or gpu.poll.mig) for gpu in facts.gpus),
    )
    shows_too_few = 0 < shown < len(mask.kept) and isinstance(mask.kept[0], int)
    if are_plain_and_working and shows_too_few and not cuda_mask.lists_all_in_order(mask, facts):
        problem = f"CUDA drops the entry {mask.kept[shown]} and all after it: CUDA can use fewer GPUs than NVML lists."
        return mask._replace(kept=mask.kept[:shown], problem=problem)
    return mask


def absent_but_relevant(facts: Facts, seen: Environment, lost: Iterable[Gpu]) -> tuple[Gpu, ...]:
    """Returns the GPUs that NVML does not list, but that the daemon or the kernel log reports as faulty.

    An absent GPU may belong to another job. So it is returned only if CUDA_VISIBLE_DEVICES names it, if the wanted
    device number is too high for the visible devices, or if the GPU explains why CUDA shows no device.
    """
    bus = seen.bus.gpus if seen.bus else {}
    may_use_every_gpu = seen.mask is None and not (seen.scheduler.name or facts.machine.container)
    absent, failed_on_open = {}, startup_causes.of_unseen_gpu(facts)
    for address in (address for address in sorted(bus) if not facts.gpu(address)):
        gpu = Gpu(Identity(address), trouble=Trouble("unlisted"), pci=bus[address])
        failed = startup_causes.failed_start(gpu, facts)
        if facts.driver.count == 0:
            is_faulty = bool(failed or startup_causes.of_gpu(gpu, facts))
        else:  # Other GPUs work, so a card that the driver does not support may be a harmless old display card.
            is_faulty = bool((failed and may_use_every_gpu) or (failed_on_open and failed_on_open[0] == address))
        if is_faulty:
            absent[address] = gpu
    absent |= {gpu.key: replace(gpu, pci=bus.get(gpu.key)) for gpu in lost}

    breaks_cuda = seen.failure is not None and may_come_from_a_faulty_gpu(seen.failure, facts)
    none_came_up = facts.driver.count == 0 and absent.keys() >= bus.keys()
    is_asked_for = may_use_every_gpu and (seen.asked or 0) >= len(seen.devices)
    named = tuple(entry.strip() for entry in (seen.mask or "").split(",") if entry.strip().startswith("GPU-"))
    all_are_relevant = is_asked_for or (not seen.devices and (breaks_cuda or none_came_up))
    return tuple(gpu for gpu in absent.values() if all_are_relevant or gpu.identity.uuid.startswith(named))


def never_came_up(facts: Facts, seen: Environment) -> Iterator[Condition]:
    """Yields a condition for each GPU that the driver could not initialise, while this process's other GPUs work.

    Yields nothing in a job or with CUDA_VISIBLE_DEVICES, because it is then unknown whether the process would have had
    that GPU.
    """
    if not (seen.bus and seen.devices) or seen.mask is not None or seen.scheduler.name:
        return
    # A container may have only some of the host's GPUs. If a GPU failed just when `doctor` opened NVML, that GPU must
    # belong to the container.
    failed_on_open, _ = startup_causes.of_unseen_gpu(facts) or ("", None)
    for address, card in sorted(seen.bus.gpus.items()):
        gpu = Gpu(Identity(address), trouble=Trouble("unlisted"), pci=card)
        is_own_gpu = not facts.gpu(address) and (address == failed_on_open or not facts.machine.container)
        if is_own_gpu and (cause := startup_causes.of_failed_gpu(gpu, facts)):
            message = f"GPU {address} failed to start, so CUDA doesn't show it. {cause.says}"
            yield condition("gpu_lost", message, *cause.steps, action=cause.action)


def may_come_from_a_faulty_gpu(failure: ProbeFailure, facts: Facts) -> bool:
    """Says whether a faulty GPU can explain why CUDA did not start.

    The GPU may be another job's, because cuInit opens every GPU. The error "no device" does not count, because it has
    many likelier causes in a job.
    """
    has_likelier_cause = failure.code == probe_safety.NO_DEVICE or probe_safety.is_obstacle(failure)
    return not has_likelier_cause and cuda_causes.may_come_from_a_broken_gpu(failure, facts)


def own_gpu_keys(facts: Facts, seen: Environment, mask: Mask | None) -> set[str]:
    """Returns the keys of the GPUs that CUDA shows to this process, or that CUDA_VISIBLE_DEVICES may mean."""
    shown = {device.gpu.address for device in seen.devices if device.gpu}
    present = [gpu for gpu in facts.gpus if gpu.poll or (gpu.trouble and not cuda_mask.is_unlisted(gpu))]
    if mask is None:
        return shown | {gpu.key for gpu in present}
    names = cuda_mask.device_names(facts)
    named = {names[entry] for entry in mask.kept if isinstance(entry, str) and entry in names}
    shows_too_few = len(seen.devices) < len(mask.kept) and not any(device.target for device in seen.devices)
    # When the variable has numbers and not UUIDs, it does not say which GPU is missing. So add every GPU that CUDA may
    # have left out: one that has an error, has not answered, or has MIG on with no instance.
    if shows_too_few and isinstance(mask.kept[0], int):
        named |= {gpu.key for gpu in present if not (gpu.poll and gpu.poll.targets()) or gpu.trouble}
    if any(not device.gpu for device in seen.devices) or (shows_too_few and len(named) < len(mask.kept)):
        named |= cuda_mask.without_uuid(facts)
    return shown | named


def should_be_shown(gpu: Gpu, seen: Environment, mask: Mask | None) -> bool:
    """Says whether CUDA should list this GPU, so that its absence counts as a failure of the GPU."""
    # When CUDA shows a MIG instance, it may leave out healthy GPUs. A device that NVML does not list may be this GPU.
    if any(device.target or not device.gpu for device in seen.devices):
        return False
    if mask is None:
        return bool(seen.devices)
    started = not seen.failure or seen.failure.code == probe_safety.NO_DEVICE
    shown = {device.uuid for device in seen.devices}
    # CUDA may drop every entry after a missing GPU, so only the first missing GPU is blamed.
    return started and gpu.identity.uuid == next((entry for entry in mask.kept if entry not in shown), None)
