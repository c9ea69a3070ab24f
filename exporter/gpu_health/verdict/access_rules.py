"""Finds the cases in which the exporter can't load the kernel module or open a device file, although a job could.

In these cases NVML gives the same errors as for a broken driver or a dead GPU, and the two must not be confused.
"""

from __future__ import annotations

from gpu_health.model.facts import Facts, Gpu, Trouble
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict import driver, fixes, startup_causes

_MAKE_FILES = Step("Create the device files", "nvidia-smi -L", "driver", needs_root=True)


def of_nvml(trouble: Trouble, facts: Facts) -> Condition | None:
    """Returns `no_permission` if NVML says "driver not loaded" only because of the exporter's sandbox."""
    if trouble.code != driver.DRIVER_NOT_LOADED:
        return None
    if file := facts.access.missing_control_file:
        message = f"The driver is loaded, but {file} is missing, and the exporter's sandbox can't create the file."
        return condition("no_permission", message, _MAKE_FILES)
    if facts.access.driver_may_load and _should_have_a_driver(facts) and not startup_causes.of_driver(facts):
        message = (
            "The nvidia kernel module is not loaded, and the exporter's sandbox can't load it. Jobs may still "
            "work, because their first CUDA call loads the module."
        )
        return condition(
            "no_permission", message, _MAKE_FILES.with_text("Load the module, or see why it does not load")
        )
    return None


def of_gpu(gpu: Gpu, facts: Facts) -> Condition | None:
    """Returns `no_permission` if a missing device file explains why NVML doesn't list the GPU, or gives errors."""
    if not (file := missing_file(gpu, facts)):
        return None
    message = f"The exporter can't see this GPU, because {file} is missing or access is denied. Jobs may still work."
    in_a_container = [fixes.expect_fewer(facts.driver.count)] if facts.machine.container and facts.driver.count else []
    return condition("no_permission", message, *in_a_container, _MAKE_FILES, fixes.ALLOW_THE_FILE)


def missing_file(gpu: Gpu, facts: Facts) -> str:
    """Returns the name of the GPU's device file, if the exporter can't use that file although a job might.

    Returns an empty string otherwise, and also if the GPU is not bound to the nvidia kernel module.
    """
    minors = facts.access.gpu_minors
    is_bound = gpu.pci.driver == "nvidia" if gpu.pci else facts.pci_count is None
    # A container gets no device file for a dead GPU. So in the exporter's image, a missing file does not show that the
    # GPU is healthy.
    if minors is None or not (is_bound and facts.access.is_confined) or facts.machine.own_image:
        return ""
    if gpu.identity.minor is not None:
        return "" if gpu.identity.minor in minors else f"/dev/nvidia{gpu.identity.minor}"
    without_minor = sum(
        bool(one.identity.minor is None and one.pci and one.pci.driver == "nvidia") for one in facts.gpus
    )
    unclaimed_minors = minors - {one.identity.minor for one in facts.gpus}
    return "its device file" if len(unclaimed_minors) < without_minor else ""


def root_must_keep_off(facts: Facts) -> bool:
    """Says whether root must not run NVIDIA's tools now.

    The tools would disturb a repair during a pause, and would hang in a hung driver.
    """
    return facts.paused or bool(facts.stuck_probes) or any(trouble.kind == "hung" for trouble in facts.troubles)


def root_could_help(facts: Facts) -> bool:
    """Says whether root's `nvidia-smi` or `nvidia-modprobe` would load a missing module or create a missing file."""
    if root_must_keep_off(facts):
        return False
    is_unloaded = facts.driver.trouble and facts.driver.trouble.code == driver.DRIVER_NOT_LOADED
    if is_unloaded and not facts.driver.module_version and _should_have_a_driver(facts):
        return True
    obstacles = (record.obstacle for gpu in facts.gpus for record in gpu.probes.values() if record.obstacle)
    return bool(
        (facts.driver.trouble and facts.access.missing_control_file)
        or any(obstacle.missing_file for obstacle in obstacles)
        or any(gpu.hidden_instances or _cannot_be_opened(gpu, facts) for gpu in facts.gpus)
    )


def _should_have_a_driver(facts: Facts) -> bool:
    return facts.pci_count != 0 and not facts.machine.wsl


def _cannot_be_opened(gpu: Gpu, facts: Facts) -> bool:
    is_denied = gpu.trouble is not None and gpu.trouble.code == driver.NO_PERMISSION
    return is_denied or bool((gpu.trouble or facts.driver.trouble) and missing_file(gpu, facts))
