"""Finds `misinstalled`: a mistake in the exporter's pod that hides the GPUs, and would look like a broken node."""

from __future__ import annotations

from gpu_health.common.text import counted
from gpu_health.model.facts import Facts, Pod, ProbeFailure, Trouble
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict import driver, fixes, pod_fixes

_REFUSED = (driver.NO_PERMISSION, driver.BLOCKED_BY_OS)
_HARDWARE_ERRORS = (*driver.GRAVE, *driver.OF_THE_HARDWARE)
_SANDBOXED, _WRONG_LIBCUDA = 304, (803, 804)

_BY_PLATFORM = (
    Step(
        "Upgrade the Helm release with your platform's values: -f platforms/gpu-operator.yaml, "
        "-f platforms/gpu-operator-dra.yaml, -f platforms/gke.yaml or -f platforms/eks.yaml"
    ),
    Step("On another platform, set the class of the NVIDIA runtime, such as --set runtimeClassName=nvidia"),
    Step("If that runtime gives GPUs only to privileged pods, as on Bottlerocket, add --set privileged=true"),
)
_RESTART = pod_fixes.RESTART_EXPORTER.with_text("If this pod has worked before, restart it")
_OWN_LIBRARIES = Step(
    "If the problem stays, build the image on a base that has no NVIDIA libraries, and check the chart's hostDriverPath"
)
# NVIDIA's DRA driver offers a GPU in MIG mode only as its instances. A claim gets its devices only once.
_UNDER_DRA = (
    Step("Under DRA, if the GPU is in MIG mode, add a claim for its MIG instances to the chart's resourceClaims"),
    pod_fixes.RESTART_EXPORTER.with_text("Under DRA without MIG, restart the exporter's pod to get a new claim"),
)
# A pod does not get a device that appeared after the pod started.
IF_THE_NODE_LISTS_IT = (
    fixes.LIST_GPUS_ON_THE_HOST.with_text("See whether the node itself lists the GPU"),
    pod_fixes.RESTART_EXPORTER.with_text(
        "If the node lists the GPU, restart the exporter's pod and skip the other steps"
    ),
)


def of_nvml(trouble: Trouble, facts: Facts, policy: Policy) -> Condition | None:
    """Returns `misinstalled` if the pod is why NVML doesn't start, and None if the node itself may be the cause."""
    if not facts.machine.pod or trouble.kind != "error" or trouble.code in _HARDWARE_ERRORS:
        return None
    drivers = {gpu.pci.driver for gpu in facts.gpus if gpu.pci}
    if not ("nvidia" in drivers if drivers else facts.driver.module_version):
        should_have_gpus = facts.gpus or facts.absent_cards or policy.expect_gpus
        return None if should_have_gpus else _no_gpus(facts)
    if trouble.code == driver.VERSION_MISMATCH:
        return _stale_libraries(facts.machine.pod, facts)
    if trouble.code == driver.LIBRARY_NOT_FOUND:
        return _misinstalled("The node's driver is loaded, but the pod has no libnvidia-ml.so.1", *_BY_PLATFORM)
    if trouble.code in _REFUSED or facts.access.missing_control_file or not facts.access.gpu_minors:
        what = f"The node's driver is loaded, but the pod can't open its devices: {driver.describe(trouble)}"
        return _misinstalled(what, _RESTART, *_BY_PLATFORM)
    return None


def of_unlisted_gpu(facts: Facts) -> Condition | None:
    """Returns `misinstalled` if NVML doesn't list a GPU that the pod may simply not have been given.

    Returns None if the GPU is probably lost. That is so if the pod asked for every GPU, or if the number of GPUs that
    NVML lists differs from the number of GPU device files in the pod.
    """
    pod, given = facts.machine.pod, len(facts.access.gpu_minors or ())
    if not pod or pod.asks_for_every_gpu or given != facts.driver.count:
        return None
    make_privileged = (
        [] if pod.privileged else [Step("If the problem stays, upgrade the Helm release with --set privileged=true")]
    )
    return _misinstalled(
        f"The pod was given {counted(given, 'GPU')}, and this GPU is not among them",
        fixes.LIST_GPUS_ON_THE_HOST.with_text("See whether the node itself lists the GPU"),
        Step(
            "If the node lists the GPU, remove any GPU from the chart's resources, and NVIDIA_VISIBLE_DEVICES "
            "from the chart's env"
        ),
        *_UNDER_DRA,
        *make_privileged,
        fixes.READ_KERNEL_LOG.with_text(
            "If the node doesn't list the GPU either, the GPU never started. Look for the cause"
        ),
    )


def of_cuda(failure: ProbeFailure, what: str, facts: Facts) -> Condition | None:
    """Returns `misinstalled` if the pod is why cuInit fails.

    NVML works in this case, which shows that the libraries that the runtime gave to the pod match the driver.
    """
    if not facts.machine.pod:
        return None
    if failure.code == _SANDBOXED:
        step = Step("Upgrade the Helm release with --set securityContext.seccompProfile.type=Unconfined")
        otherwise = Step("If that isn't enough, use --set privileged=true")
        steps = (_RESTART, fixes.READ_KERNEL_LOG) if facts.machine.pod.privileged else (step, otherwise)
        return _misinstalled(f"The pod's sandbox refuses a system call that CUDA needs: {what}", *steps)
    if failure.code in _WRONG_LIBCUDA:
        what = f"The pod's {failure.library or 'libcuda'} does not belong to the driver: {what}"
        return _misinstalled(what, fixes.INSTALL_LIBRARIES, _OWN_LIBRARIES)
    return None


def _no_gpus(facts: Facts) -> Condition:
    what = "The pod runs on a node where it sees no NVIDIA GPU"
    if facts.passed_through:
        what = "The pod runs on a node whose GPUs are all set aside for virtual machines"
    return _misinstalled(
        what,
        Step("Keep the pod off such nodes with the chart's gpuOperatorLabel, nodeSelector or affinity"),
        Step("If this node should have GPUs, look for them on the PCI bus", "lspci -k -d 10de:"),
    )


def _stale_libraries(pod: Pod, facts: Facts) -> Condition | None:
    """Returns `misinstalled` if the pod's NVML differs from the driver, and the node's own NVML is not to blame.

    A pod keeps the libraries that it started with. They are still the node's libraries unless the kernel module has
    changed since.
    """
    library, module = facts.driver.library_version, facts.driver.module_version
    # Without the first version, only libraries that are newer than the module show that the node needs a reboot.
    if pod.first_driver is None:
        are_the_nodes = library and module and _as_numbers(library) > _as_numbers(module)
    else:
        are_the_nodes = module and module == pod.first_driver
    if are_the_nodes:
        return None
    what = (
        f"The pod's NVML is {library or 'of an unknown version'}, "
        f"but the node's driver is {module or 'of another version'}"
    )
    return _misinstalled(what, pod_fixes.RESTART_EXPORTER, _OWN_LIBRARIES)


def _as_numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdecimal()]


def _misinstalled(what: str, *steps: Step) -> Condition:
    message = f"{what}. The exporter is not installed correctly, and no GPU is known to be at fault."
    return condition("misinstalled", message, *steps)
