"""`misinstalled`: what keeps the exporter's pod from the GPUs, and would otherwise pass for a broken node."""

from __future__ import annotations

from gpu_health.common.text import counted
from gpu_health.model.facts import Facts, Pod, ProbeFailure, Trouble
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict import driver, fixes, pod_fixes

_REFUSED = (driver.NO_PERMISSION, driver.BLOCKED_BY_OS)
_OF_THE_GPUS = (*driver.GRAVE, *driver.OF_THE_HARDWARE)
_SANDBOXED, _WRONG_LIBCUDA = 304, (803, 804)

_BY_PLATFORM = (
    Step(
        "Upgrade the Helm release with your platform's values: -f platforms/gpu-operator.yaml, "
        "-f platforms/gpu-operator-dra.yaml, -f platforms/gke.yaml or -f platforms/eks.yaml"
    ),
    Step("On another platform, name the NVIDIA runtime's class, as with --set runtimeClassName=nvidia"),
    Step("Where that runtime gives no GPUs to a pod without privilege, as Bottlerocket's, add --set privileged=true"),
)
_RESTART = pod_fixes.RESTART_OURSELVES.with_text("If this pod has worked before, restart it")
_OWN_LIBRARIES = Step(
    "If it stays, build the image on a base that has no NVIDIA libraries, and check the chart's hostDriverPath"
)
# NVIDIA's DRA driver offers a GPU in MIG mode only as its instances, and a claim is filled once.
_UNDER_DRA = (
    Step("Under DRA, if it is in MIG mode, add a claim on its instances to the chart's resourceClaims"),
    pod_fixes.RESTART_OURSELVES.with_text("Under DRA, if it is not, restart the exporter's pod for a new claim"),
)
# A pod gets no device that came after its start.
IF_THE_NODE_LISTS_IT = (
    fixes.LIST_GPUS_ON_THE_HOST.with_text("See whether the node itself lists it"),
    pod_fixes.RESTART_OURSELVES.with_text("If it does, restart the exporter's pod and do no more"),
)


def of_nvml(trouble: Trouble, facts: Facts, policy: Policy) -> Condition | None:
    """For NVML that doesn't start. None where the node itself may be the cause."""
    if not facts.machine.pod or trouble.kind != "error" or trouble.code in _OF_THE_GPUS:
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
    """A GPU is lost only if the pod asked for every one, or has a device file more than NVML has GPUs."""
    pod, given = facts.machine.pod, len(facts.access.gpu_minors or ())
    if not pod or pod.asks_for_every_gpu or given != facts.driver.count:
        return None
    for_more = [] if pod.privileged else [Step("If it stays, upgrade the Helm release with --set privileged=true")]
    return _misinstalled(
        f"The pod was given {counted(given, 'GPU')}, and this is not among them",
        fixes.LIST_GPUS_ON_THE_HOST.with_text("See whether the node itself lists it"),
        Step("If it does, take any GPU out of the chart's resources, and NVIDIA_VISIBLE_DEVICES out of its env"),
        *_UNDER_DRA,
        *for_more,
        fixes.READ_KERNEL_LOG.with_text("If the node doesn't list it either, it never started. Look for the cause"),
    )


def of_cuda(failure: ProbeFailure, what: str, facts: Facts) -> Condition | None:
    """For a cuInit that fails while NVML works, so that the pod's libraries do suit the driver."""
    if not facts.machine.pod:
        return None
    if failure.code == _SANDBOXED:
        step = Step("Upgrade the Helm release with --set securityContext.seccompProfile.type=Unconfined")
        otherwise = Step("If that isn't enough, use --set privileged=true")
        steps = (_RESTART, fixes.READ_KERNEL_LOG) if facts.machine.pod.privileged else (step, otherwise)
        return _misinstalled(f"The pod's sandbox refuses a system call of CUDA's: {what}", *steps)
    if failure.code in _WRONG_LIBCUDA:
        what = f"The pod's {failure.library or 'libcuda'} is not the driver's: {what}"
        return _misinstalled(what, fixes.INSTALL_LIBRARIES, _OWN_LIBRARIES)
    return None


def _no_gpus(facts: Facts) -> Condition:
    what = "The pod runs on a node where it sees no NVIDIA GPU"
    if facts.passed_through:
        what = "The pod runs on a node whose GPUs are all set aside for virtual machines"
    return _misinstalled(
        what,
        Step("Keep it off such nodes with the chart's gpuOperatorLabel, nodeSelector or affinity"),
        Step("If this node should have GPUs, look for them", "lspci -k -d 10de:"),
    )


def _stale_libraries(pod: Pod, facts: Facts) -> Condition | None:
    """A pod keeps the libraries that it started with, so they are the node's own unless the module has changed."""
    library, module = facts.driver.library_version, facts.driver.module_version
    if pod.first_driver is None:  # then only newer ones show that the node awaits a reboot
        are_the_nodes = library and module and _as_numbers(library) > _as_numbers(module)
    else:
        are_the_nodes = module and module == pod.first_driver
    if are_the_nodes:
        return None
    what = f"The pod's NVML is {library or 'of an unknown version'}, and the node's driver {module or 'of another'}"
    return _misinstalled(what, pod_fixes.RESTART_OURSELVES, _OWN_LIBRARIES)


def _as_numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdecimal()]


def _misinstalled(what: str, *steps: Step) -> Condition:
    message = f"{what}. The exporter's install is wrong; no GPU is known to be at fault."
    return condition("misinstalled", message, *steps)
