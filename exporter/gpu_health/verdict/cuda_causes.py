"""Explains each CUDA error for each kind of machine. An error that is not in the table has an unknown cause."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from gpu_health.model.facts import Facts, Identity, ProbeFailure
from gpu_health.model.reasons import Action
from gpu_health.model.verdicts import Step
from gpu_health.verdict import fixes, probe_safety, startup_causes
from gpu_health.verdict.startup_causes import Cause

Where = Literal[
    "wsl", "guest", "vgpu", "container", "confidential", "rack_scale", "unified_memory",
    "nvswitch",  # this machine has NVSwitches, so it runs Fabric Manager itself
    "no_nvswitch",  # the PCI bus can be read, and has no NVSwitch
    "others_registered",  # the fabric works for other GPUs
    "compat_library",  # libcuda came from a toolkit's forward-compatibility folder
    "cuinit", "after_cuinit",
]  # fmt: skip


class CudaCause(NamedTuple):
    """One row of the table: which errors it explains, on what kind of machine, and what to do."""

    codes: Collection[int]
    where: tuple[Where, ...]  # the row matches only if all of these are true
    says: str
    steps: tuple[Step, ...]
    action: Action = "configure"
    reset: bool = False  # whether a reset of the GPU follows the steps
    # A GPU that is lost or needs a reset gives this error too. If there is such a GPU, it is the better explanation.
    is_guess: bool = False


_FABRIC = (probe_safety.SYSTEM_NOT_READY,)
_UNKNOWN_ERROR = 999
# On these boards the switches are managed through network adapters, and are not on the PCI bus.
_SWITCHES_OFF_THE_BUS = re.compile(r"\bB[123]00\b")
_WHOLE_BOARD = 8  # the number of GPUs on such a board

_FABRIC_STATE = Step(
    "See whether the GPUs have registered with the fabric", "nvidia-smi -q | grep -A 8 Fabric", "gpu", needs_shell=True
)
_FABRIC_LOG = Step(
    "Read Fabric Manager's log", "journalctl -u nvidia-fabricmanager -n 30", operator_task="read_fabric_log"
)
_START_FABRIC_MANAGER = (
    Step(
        "Install Fabric Manager in the same version as the driver, and start it",
        "systemctl restart nvidia-fabricmanager",
        needs_root=True,
        operator_task="restart_driver",
    ),
    _FABRIC_LOG.with_text("If Fabric Manager doesn't start, read its log"),
)
_WHAT_TO_ASK = "your provider or admin to check Fabric Manager on the host, and this virtual machine's fabric partition"
_ASK_THE_HOST = Step(f"Ask {_WHAT_TO_ASK}")
_READY_STATE = Step(
    "If this is a confidential GPU, see whether its state is ready", "nvidia-smi conf-compute -grs", "gpu"
)
_LIST_LIBCUDA = Step("List the copies of libcuda", "ldconfig -p | grep libcuda", "beside_exporter", needs_shell=True)
_DROP_COMPAT = Step("Remove the compat folder from LD_LIBRARY_PATH and from /etc/ld.so.conf.d, or upgrade the driver")
_SET_READY = Step(
    "Attest the GPU. Only if the attestation passes, set the GPU's state to ready",
    "nvidia-smi conf-compute -srs 1",
    "gpu",
    needs_root=True,
)
# Only the second half of this command runs as root, so `rendered` puts sudo there.
_KEEP_HMM_OFF = Step(
    "If that helps, make the option permanent",
    "echo 'options nvidia_uvm uvm_disable_hmm=1' | tee /etc/modprobe.d/nvidia-uvm-hmm.conf",
    rendered="echo 'options nvidia_uvm uvm_disable_hmm=1' | sudo tee /etc/modprobe.d/nvidia-uvm-hmm.conf",
    needs_root=True,
    needs_shell=True,
    operator_task="keep_module_option",
)


def _reload_uvm(text: str, options: str = "") -> Step:
    # Unlike rmmod, modprobe -r also succeeds when the module isn't loaded.
    return fixes.paused(Step(text, f"sh -c 'modprobe -r nvidia_uvm && modprobe nvidia_uvm{options}'", "driver"))


# The first row that matches is used.
# fmt: off
CUDA_CAUSES = (
    CudaCause(_FABRIC, ("rack_scale",),
              "In a rack-scale system, Fabric Manager runs on the NVLink switch trays and not on this node.",
              (_FABRIC_STATE, Step("Ask the rack's admin to check the switch trays, and this node's NVLink partition")),
              "investigate"),
    CudaCause(_FABRIC, ("others_registered", "guest", "no_nvswitch"),
              "The fabric works for other GPUs. Fabric Manager runs on this virtual machine's host.",
              (_ASK_THE_HOST,), "investigate"),
    CudaCause(_FABRIC, ("others_registered",),
              "The fabric works for other GPUs, so Fabric Manager is running. Restarting it could end their jobs.",
              (_FABRIC_LOG,), "investigate", reset=True),
    CudaCause(_FABRIC, ("confidential",),
              "A confidential GPU accepts no work until it has been attested and its state is set to ready.",
              (_SET_READY,
               Step("If the state is ready, check Fabric Manager on the machine that has the NVSwitches"))),
    CudaCause(_FABRIC, ("nvswitch",),
              "On an NVSwitch system, CUDA waits for Fabric Manager.",
              _START_FABRIC_MANAGER),
    CudaCause(_FABRIC, ("guest", "no_nvswitch"),
              "This virtual machine has no NVSwitch, so Fabric Manager must run on the hypervisor and not here.",
              (_ASK_THE_HOST, _READY_STATE)),
    CudaCause(_FABRIC, ("no_nvswitch",),
              "There is no NVSwitch on this machine's PCI bus, so starting Fabric Manager here can't help.",
              (Step(f"If this is a virtual machine, ask {_WHAT_TO_ASK}"), _READY_STATE,
               Step("If the board should have NVSwitches, look for them on the PCI bus", "lspci -k -d 10de:")),
              "investigate"),
    CudaCause(_FABRIC, (),
              "CUDA waits for Fabric Manager, which runs on the machine that has the NVSwitches.",
              (Step("See whether this machine has NVSwitches", "lspci -d 10de::0680"),
               Step(f"If this is a virtual machine without NVSwitches, ask {_WHAT_TO_ASK}"),
               _START_FABRIC_MANAGER[0].with_text(
                   "Otherwise start Fabric Manager, in the same version as the driver"))),

    CudaCause((2,), ("unified_memory",),
              "There is no memory for a new process, and a reset would not free any.",
              (fixes.FLUSH_PAGE_CACHE, Step("If that isn't enough, see what uses the memory", "free -h"))),
    CudaCause((2,), ("cuinit",),
              "cuInit reserves a very large address range, so it fails under a limit on virtual memory.",
              (fixes.LIFT_ADDRESS_LIMIT,),
              "investigate"),
    CudaCause((2,), (),
              "The GPU has too little free memory.",
              (Step("See which processes have the GPUs open",
                    "fuser -v /dev/nvidia*", needs_root=True, needs_shell=True),),
              "investigate"),
    CudaCause((100, 803, 804), ("wsl", "cuinit"),
              "Under WSL2, libcuda must come from /usr/lib/wsl/lib. A Linux driver's copy may be loaded instead.",
              (fixes.USE_WSL_LIBRARIES,)),
    CudaCause((3, _UNKNOWN_ERROR), ("wsl", "cuinit"),
              "Under WSL2, the link to the Windows driver breaks after a driver update, or after Windows sleeps.",
              (Step("Restart WSL, which ends all of its processes", "wsl.exe --shutdown"),), "investigate"),
    CudaCause((3,), ("cuinit",),
              "NVML works, so the cause is often the HMM mode of the nvidia_uvm module.",
              (_reload_uvm("End every CUDA process, then reload nvidia_uvm without HMM",
                           " uvm_disable_hmm=1"),
               _KEEP_HMM_OFF),
              "investigate", is_guess=True),
    CudaCause((100,), ("container", "cuinit"),
              "CUDA finds no device, although NVML finds GPUs.",
              (fixes.CHECK_CONTAINERS_DEVICES,),
              "investigate", is_guess=True),
    CudaCause((100,), ("cuinit",),
              "CUDA finds no device, although NVML finds GPUs.",
              (fixes.CHECK_DEVICE_FILES,),
              "investigate", is_guess=True),
    CudaCause((102,), (),
              "The vGPU has no licence.",
              (Step("Check the licence token and the licence server, and read the log",
                    "journalctl -u nvidia-gridd -n 30",
                    operator_task="read_driver_log"),)),
    CudaCause((214, 226), (),
              "The GPU has had an uncorrectable hardware error.",
              (fixes.READ_KERNEL_LOG,), "reset", reset=True),
    CudaCause((220,), (),
              "The GPU has had an uncorrectable NVLink error.",
              (fixes.READ_KERNEL_LOG,), "reset", reset=True),
    CudaCause((304,), ("cuinit",),
              "A system call was refused, probably by a sandbox.",
              (Step("Allow memfd_create, AF_UNIX and /proc/driver/nvidia in the systemd unit or the container"),)),
    CudaCause((700, *range(714, 720)), ("after_cuinit",),
              "A tiny CUDA kernel failed, although it runs on any healthy GPU.",
              (fixes.READ_KERNEL_LOG,), "investigate", reset=True),
    CudaCause((801,), ("vgpu",),
              "This vGPU's profile doesn't allow CUDA. Profiles of the A and B series never allow CUDA.",
              (Step("On the hypervisor, give this virtual machine a C or Q series profile"),)),
    CudaCause((803,), ("compat_library",),
              "This libcuda is a forward-compatibility library that doesn't work with this driver. The GPUs are fine.",
              (_DROP_COMPAT,)),
    CudaCause((803,), (),
              "This libcuda doesn't match the kernel module. The GPUs are fine.",
              (_LIST_LIBCUDA, Step("Remove each copy that is not the driver's. If the driver was upgraded, reboot"))),
    CudaCause((804,), (),
              "This libcuda is a forward-compatibility library that these GPUs don't support. The GPUs are fine.",
              (_DROP_COMPAT,)),
    CudaCause(probe_safety.MPS_ERRORS, (),
              "This error comes from MPS, and not from a GPU.",
              (Step("See which MPS daemon runs", "pgrep -a nvidia-cuda-mps"),
               Step("Restart the MPS daemon, or remove the pipe folder that a dead daemon left behind. The folder "
                    "is CUDA_MPS_PIPE_DIRECTORY, or else /tmp/nvidia-mps"))),
    CudaCause((_UNKNOWN_ERROR,), ("container", "cuinit"),
              "Usually this container lacks /dev/nvidia-uvm, or the nvidia_uvm module is missing or was broken by "
              "a suspend.",
              (fixes.CHECK_CONTAINERS_UVM,
               _reload_uvm("Otherwise end every CUDA process, then reload the module")),
              "investigate", is_guess=True),
    CudaCause((_UNKNOWN_ERROR,), ("cuinit",),
              "Usually the nvidia_uvm module is missing, blocked, or broken by a suspend.",
              (_reload_uvm("End every CUDA process, then reload the module"),), "investigate", is_guess=True),
)
# fmt: on

UNKNOWN = Cause("The cause is not known.", (fixes.READ_KERNEL_LOG,), "investigate")
FABRIC_NOT_READY = ProbeFailure("init", "CUDA_ERROR_SYSTEM_NOT_READY", probe_safety.SYSTEM_NOT_READY)


def explain(failure: ProbeFailure, facts: Facts, gpu: Identity | None = None) -> Cause:
    """Returns the cause of a CUDA error, with its fix. `gpu` is the GPU that fails, or None if all GPUs fail."""
    row = _matching_row(failure, facts, gpu)
    if logged := _from_the_kernel_log(failure, facts, gpu):
        return logged
    # A cause that would break CUDA on the whole node does not explain why only one GPU fails.
    if not row or (gpu and row.is_guess and len(facts.gpus) > 1):
        return UNKNOWN
    steps = list(row.steps)
    if row.reset:
        steps.append(fixes.reset(gpu) if gpu else fixes.REBOOT)
    return Cause(row.says, tuple(steps), "reboot" if row.action == "reset" and not gpu else row.action)


def may_come_from_a_broken_gpu(failure: ProbeFailure, facts: Facts) -> bool:
    """Says whether a GPU that is lost or needs a reset could be the cause of this error."""
    row = _matching_row(failure, facts, None)
    return not row or row.is_guess


def _from_the_kernel_log(failure: ProbeFailure, facts: Facts, gpu: Identity | None) -> Cause | None:
    if failure.code in _FABRIC and not _others_are_registered(facts, gpu):
        return startup_causes.of_stage("fabric", facts)
    if (failure.code, failure.phase) == (_UNKNOWN_ERROR, "init"):
        return startup_causes.of_stage("uvm", facts)
    return None


def _matching_row(failure: ProbeFailure, facts: Facts, gpu: Identity | None) -> CudaCause | None:
    machine = facts.machine
    on_blackwell_board = any(_SWITCHES_OFF_THE_BUS.search(other.identity.name) for other in facts.gpus)
    has_switches = facts.has_nvswitch or (on_blackwell_board and (not machine.guest or len(facts.gpus) >= _WHOLE_BOARD))
    is_true: dict[Where, bool] = {
        "wsl": machine.wsl,
        "guest": machine.guest,
        "vgpu": machine.vgpu,
        "container": machine.container,
        "confidential": machine.confidential,
        "rack_scale": machine.rack_scale,
        "unified_memory": machine.unified_memory,
        "nvswitch": has_switches,
        "no_nvswitch": not has_switches and facts.pci_count is not None,
        "others_registered": _others_are_registered(facts, gpu),
        "compat_library": "/compat" in failure.library,
        "cuinit": failure.phase == "init",
        "after_cuinit": failure.phase != "init",
    }
    return next((row for row in CUDA_CAUSES if failure.code in row.codes and all(map(is_true.get, row.where))), None)


def _others_are_registered(facts: Facts, gpu: Identity | None) -> bool:
    return gpu is not None and any(
        other.poll and other.poll.telemetry.get("gpu_fabric_ready") for other in facts.gpus if other.identity != gpu
    )
