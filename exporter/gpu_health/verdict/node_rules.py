"""Finds the conditions of the whole node. Each is reported once, and not once for every GPU."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_health.common.text import counted, duration, listed
from gpu_health.model.facts import Driver, Facts, Fault, Trouble
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict import (
    access_rules,
    clearing,
    driver,
    fault_rules,
    fixes,
    history_rules,
    install_rules,
    startup_causes,
)

_NODE_WIDE_ERRORS = (driver.NO_PERMISSION, driver.DRIVER_NOT_LOADED, driver.VERSION_MISMATCH)
_LOAD_MODULE = Step(
    "Load the module, or see why it does not load", "modprobe nvidia", needs_root=True, operator_task="restart_driver"
)
_BUILD_MODULE = Step(
    "If the module is not found, as after a kernel upgrade, install this kernel's headers and build the module",
    "dkms autoinstall && modprobe nvidia",
    rendered="sudo dkms autoinstall && sudo modprobe nvidia",
    needs_root=True,
    needs_shell=True,
    operator_task="restart_driver",
)
_COMPARE_VERSIONS = Step(
    "If the module on disk and the library differ in version, first install the same version of every driver "
    "package. To see the module's version",
    "modinfo -F version nvidia",
    "driver",
)


def driver_trouble(facts: Facts, policy: Policy, now: float) -> Trouble | None:
    """Returns the trouble that keeps NVML from answering for the whole node, if there is any."""
    troubles = [gpu.trouble for gpu in facts.gpus]
    codes = {trouble.code if trouble else None for trouble in troubles}
    if trouble := driver.established(facts.driver.trouble, policy, now):
        each_explained = bool(codes) and codes <= set(driver.GRAVE)
        return None if each_explained and trouble.code in codes else trouble
    return troubles[0] if len(codes) == 1 and codes <= set(_NODE_WIDE_ERRORS) else None


def conditions(facts: Facts, trouble: Trouble | None, policy: Policy, now: float) -> Iterator[Condition]:
    if facts.pause and facts.paused:
        until = facts.pause.until
        how_long = "while a command runs" if until is None else f"for another {duration(max(1, round(until - now)))}"
        message = f"The exporter is paused, and does not use the driver {how_long}."
        yield condition("paused", message, fixes.exporter("When the maintenance is done, end the pause", "resume"))
    elif trouble:
        yield install_rules.of_nvml(trouble, facts, policy) or _of_driver_trouble(facts, trouble, policy)
    elif facts.stuck_probes:
        yield _too_many_stuck("probes", facts.stuck_probes)
    elif facts.driver.version and facts.driver.hosts_library not in ("", facts.driver.version):
        yield _upgraded_on_the_host(facts.driver)

    counted_once = facts.driver.count is not None or (trouble and facts.pci_count is not None)
    present = max(len(facts.gpus), facts.driver.count or 0)  # NVML counts the GPUs before it identifies them
    if counted_once and policy.expect_gpus and present < policy.expect_gpus:
        yield condition(
            "gpu_missing",
            f"The node has {counted(present, 'GPU')}, but {policy.expect_gpus} "
            f"{'is' if policy.expect_gpus == 1 else 'are'} expected.",
            Step("List the cards", "lspci -d 10de:"),
            Step("Power-cycle the node. If a card is still missing, reseat or replace the card", repair="hands_on"),
        )
    yield from history_rules.missing(facts, policy)

    for fault in facts.faults:
        if fault.kind == "lockup" and not clearing.has_expired(fault, policy, now):
            yield _lockup(fault)
    if fatal := [fault for fault in facts.faults if fault.kind == "sxid"]:
        yield condition(
            "nvswitch_fault",
            f"The NVSwitch at {fatal[0].detail} logged the fatal SXid {fatal[0].code}, so multi-GPU jobs may fail.",
            fixes.REBOOT,
            since=fatal[0].first_at,
        )


def _lockup(fault: Fault) -> Condition:
    return condition(
        "driver_lockup",
        f"The kernel reported {fault.detail} in NVIDIA code, which is often a sign that the driver will hang.",
        Step(
            "Read the stack trace",
            "dmesg -T | grep -A 40 -E 'soft lockup|blocked for more than'",
            needs_root=True,
            needs_shell=True,
        ),
        fixes.REBOOT_IF_IT_REPEATS,
        since=fault.first_at,
    )


def _too_many_stuck(children: str, pids: tuple[int, ...]) -> Condition:
    """Returns the condition for an exporter that starts no more children, because too many are stuck.

    One hung GPU is enough to cause this, so the condition does not make the other GPUs unavailable.
    """
    message = (
        f"The exporter's {children} (pids {listed(pids)}) are stuck in the driver and can't be killed. "
        f"The exporter starts no more {children}, so it can't tell which GPUs still work."
    )
    return condition("query_failed", message, fixes.REBOOT, action="reboot")


def _of_driver_trouble(facts: Facts, trouble: Trouble, policy: Policy) -> Condition:
    if trouble.pids:
        return _too_many_stuck("NVML workers", trouble.pids)
    if trouble.kind == "hung":
        return fault_rules.hung(trouble, policy)
    if out_of_reach := access_rules.of_nvml(trouble, facts):
        return out_of_reach
    if trouble.code in (driver.DRIVER_NOT_LOADED, driver.LIBRARY_NOT_FOUND):
        return _not_loaded(facts, trouble)
    if trouble.code == driver.VERSION_MISMATCH:
        return _mismatch(facts)
    if trouble.code == driver.NO_PERMISSION:
        return condition(
            "no_permission",
            f"Permission to open the NVIDIA device files is denied: {driver.describe(trouble)}.",
            fixes.ALLOW_DEVICES,
        )
    if trouble.code in driver.GRAVE:
        message = f"{driver.describe(trouble)}, but NVML doesn't say which GPU is affected."
        return condition("query_failed", message, fixes.REBOOT, action="reboot")
    if trouble.code in driver.OF_THE_HARDWARE:
        message = f"{driver.describe(trouble)}, but NVML doesn't say which GPU is affected."
        power = (fixes.CONNECT_POWER,) if trouble.code == driver.NO_POWER else ()
        return condition("query_failed", message, fixes.READ_KERNEL_LOG, *power)
    what = f"The NVML worker keeps exiting ({trouble.detail})" if trouble.kind == "crash" else driver.describe(trouble)
    if facts.machine.wsl:
        return condition(
            "query_failed", f"{what}.", Step("See whether Windows can read the GPU", "nvidia-smi.exe -L", "driver")
        )
    in_a_container = " A container gets this error when it loses its devices, as after systemctl daemon-reload."
    return condition(
        "query_failed",
        f"{what}.{'' if trouble.kind == 'crash' else in_a_container}",
        fixes.LIST_GPUS_ON_THE_HOST,
        fixes.RESTART_EXPORTER,
        fixes.READ_KERNEL_LOG.with_text("If nvidia-smi fails too, look for the cause in the kernel log"),
    )


def _not_loaded(facts: Facts, trouble: Trouble) -> Condition:
    # In a pod, this line is reached only if no GPU is bound to the kernel module. So the library is not the cause.
    no_library = trouble.code == driver.LIBRARY_NOT_FOUND and not facts.machine.pod
    if facts.machine.wsl:
        message = f"Under WSL2 the driver belongs to Windows, and NVML can't reach it: {driver.describe(trouble)}."
        return condition("driver_not_loaded", message, fixes.USE_WSL_LIBRARIES)
    message = f"The nvidia kernel module is not loaded: {driver.describe(trouble)}."
    if no_library:
        message = "libnvidia-ml.so.1 is not on the library path."
    if facts.pci_count == 0:
        return _no_gpu(message, facts)
    if no_library:
        install = Step("Install the NVIDIA driver. A container needs the NVIDIA runtime, such as Docker's --gpus all")
        return condition("driver_not_loaded", message, install)
    if cause := startup_causes.of_driver(facts):
        return condition("driver_not_loaded", f"{message} {cause.says}", *cause.steps, action=cause.action)
    return condition("driver_not_loaded", message, _LOAD_MODULE, _BUILD_MODULE)


def _no_gpu(message: str, facts: Facts) -> Condition:
    if facts.passed_through:
        message += " Every NVIDIA GPU here is set aside for virtual machines, for example by vfio-pci."
        step = Step("If that is intended, do nothing. To see which driver has the GPUs", "lspci -k -d 10de:")
        return condition("driver_not_loaded", message, step)
    step = Step("Do nothing, unless this machine should have a GPU. To list NVIDIA's devices", "lspci -d 10de:")
    return condition("driver_not_loaded", f"{message} There is no NVIDIA GPU on the PCI bus.", step)


def _upgraded_on_the_host(found: Driver) -> Condition:
    message = (
        f"The host's NVML library is now {found.hosts_library}, but the loaded kernel module is {found.version}. "
        "Running containers keep the old library and still work, but new containers fail."
    )
    return condition("driver_mismatch", message, _COMPARE_VERSIONS, fixes.REBOOT)


def _mismatch(facts: Facts) -> Condition:
    logged = facts.last_kernel_event.get("api_mismatch")
    logged_library, _, logged_module = (logged.detail if logged else "").partition(" ")
    library = facts.driver.library_version or logged_library or "of an unknown version"
    module = facts.driver.module_version or logged_module or "of another version"
    steps = [_COMPARE_VERSIONS, fixes.REBOOT]
    if facts.machine.pod:
        steps.insert(
            0, Step("If nvidia-smi works on the node, check the chart's hostDriverPath and skip the other steps")
        )
    elif facts.machine.container:  # a container keeps the libraries that it started with
        steps.insert(0, Step("If nvidia-smi works on the host, only this container needs a restart"))
    return condition(
        "driver_mismatch",
        f"The NVML library is {library}, but the loaded kernel module is {module}. This usually follows a driver "
        "upgrade without a reboot.",
        *steps,
    )
