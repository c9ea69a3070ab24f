"""Which of the node's GPUs are this process's: those that CUDA shows, and those that it should."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpu_health.doctor.observations import Environment
from gpu_health.model.facts import Facts, Gpu, Identity, ProbeFailure, Trouble
from gpu_health.model.verdicts import Condition, condition
from gpu_health.verdict import cuda_causes, cuda_mask, probe_safety, startup_causes
from gpu_health.verdict.cuda_mask import Mask


def read_mask(facts: Facts, seen: Environment) -> Mask | None:
    if seen.mask is None:
        return None
    mask = cuda_mask.read(seen.mask, facts)
    shown, sound = len(seen.devices), all(gpu.poll and not (gpu.trouble or gpu.poll.mig) for gpu in facts.gpus)
    short = 0 < shown < len(mask.kept) and isinstance(mask.kept[0], int)
    if sound and short and not cuda_mask.numbers_them_all(mask, facts):
        problem = f"CUDA drops the entry {mask.kept[shown]} and all after it: it can use fewer GPUs than NVML lists."
        return mask._replace(kept=mask.kept[:shown], problem=problem)
    return mask


def absent_but_relevant(facts: Facts, seen: Environment, lost: Iterable[Gpu]) -> tuple[Gpu, ...]:
    """GPUs that NVML doesn't list, and that the daemon or the kernel log speaks of.

    A job sees only its own GPUs, so these count only if the mask names them, or if they explain why nothing works.
    """
    bus = seen.bus.gpus if seen.bus else {}
    has_them_all = seen.mask is None and not (seen.scheduler.name or facts.machine.container)
    absent, failed_for_us = {}, startup_causes.of_unseen_gpu(facts)
    for address in (address for address in sorted(bus) if not facts.gpu(address)):
        gpu = Gpu(Identity(address), trouble=Trouble("unlisted"), pci=bus[address])
        failed = startup_causes.failed_start(gpu, facts)
        if facts.driver.count == 0:
            is_sick = bool(failed or startup_causes.of_gpu(gpu, facts))
        else:  # beside GPUs that work, a card that the driver has declined may be an old display card
            is_sick = bool((failed and has_them_all) or (failed_for_us and failed_for_us[0] == address))
        if is_sick:
            absent[address] = gpu
    absent |= {gpu.key: replace(gpu, pci=bus.get(gpu.key)) for gpu in lost}

    breaks_cuda = seen.failure is not None and may_come_from_a_sick_gpu(seen.failure, facts)
    none_came_up = facts.driver.count == 0 and absent.keys() >= bus.keys()
    is_asked_for = has_them_all and (seen.asked or 0) >= len(seen.devices)
    named = tuple(entry.strip() for entry in (seen.mask or "").split(",") if entry.strip().startswith("GPU-"))
    all_count = is_asked_for or (not seen.devices and (breaks_cuda or none_came_up))
    return tuple(gpu for gpu in absent.values() if all_count or gpu.identity.uuid.startswith(named))


def never_came_up(facts: Facts, seen: Environment) -> Iterator[Condition]:
    """GPUs that this process would have beside those that work. Nothing says which a job or a mask would get."""
    if not (seen.bus and seen.devices) or seen.mask is not None or seen.scheduler.name:
        return
    # A container may have been given only some, but one that failed as we opened NVML is among those.
    failed_for_us, _ = startup_causes.of_unseen_gpu(facts) or ("", None)
    for address, card in sorted(seen.bus.gpus.items()):
        gpu = Gpu(Identity(address), trouble=Trouble("unlisted"), pci=card)
        is_ours = not facts.gpu(address) and (address == failed_for_us or not facts.machine.container)
        if is_ours and (cause := startup_causes.of_failed_gpu(gpu, facts)):
            message = f"GPU {address} never came up, so CUDA doesn't show it. {cause.says}"
            yield condition("gpu_lost", message, *cause.steps, action=cause.action)


def may_come_from_a_sick_gpu(failure: ProbeFailure, facts: Facts) -> bool:
    """Also from another job's, since cuInit opens them all. "No device" has too many likelier causes in a job."""
    is_ours = failure.code == probe_safety.NO_DEVICE or probe_safety.is_obstacle(failure)
    return not is_ours and cuda_causes.may_come_from_a_sick_gpu(failure, facts)


def keys(facts: Facts, seen: Environment, mask: Mask | None) -> set[str]:
    shown = {device.gpu.address for device in seen.devices if device.gpu}
    here = [gpu for gpu in facts.gpus if gpu.poll or (gpu.trouble and not cuda_mask.is_unlisted(gpu))]
    if mask is None:
        return shown | {gpu.key for gpu in here}
    names = cuda_mask.device_names(facts)
    named = {names[entry] for entry in mask.kept if isinstance(entry, str) and entry in names}
    short = len(seen.devices) < len(mask.kept) and not any(device.target for device in seen.devices)
    if short and isinstance(mask.kept[0], int):  # a number can't be placed; these would explain it
        named |= {gpu.key for gpu in here if not (gpu.poll and gpu.poll.targets()) or gpu.trouble}
    if any(not device.gpu for device in seen.devices) or (short and len(named) < len(mask.kept)):
        named |= cuda_mask.nameless(facts)
    return shown | named


def should_be_shown(gpu: Gpu, seen: Environment, mask: Mask | None) -> bool:
    if any(device.target or not device.gpu for device in seen.devices):  # a MIG instance hides the rest
        return False
    if mask is None:
        return bool(seen.devices)
    started = not seen.failure or seen.failure.code == probe_safety.NO_DEVICE
    shown = {device.uuid for device in seen.devices}
    # CUDA may drop all that follow it, so only the first that is missing is to blame.
    return started and gpu.identity.uuid == next((entry for entry in mask.kept if entry not in shown), None)
