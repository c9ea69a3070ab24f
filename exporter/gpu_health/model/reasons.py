"""The catalogue of reasons. The docs' reference and the alerts' texts are made from it."""

from dataclasses import dataclass
from typing import Literal

Effect = Literal["unavailable", "unknown", "degraded", "busy", "notice"]
Action = Literal["none", "configure", "investigate", "reset", "reboot", "replace"]
REPAIR_ACTIONS: tuple[Action, ...] = ("replace", "reboot", "reset")  # the most drastic comes first
Scope = Literal["gpu", "node", "both", "doctor"]

# A test holds this list against the catalogue, and mypy holds every use against this list.
ReasonName = Literal[
    "exclusive_mode", "exclusive_held", "memory_full", "compute_prohibited", "mig_no_instances",
    "mig_change_pending", "config_mismatch", "probe_failed", "cuda_invisible", "driver_hung", "gpu_lost",
    "reset_required", "xid_fault", "fabric_not_ready", "row_remap_failed", "memory_unrepairable",
    "row_remap_pending", "ecc_uncorrectable", "thermal_slowdown", "power_brake", "pcie_degraded", "nvlink_down",
    "fabric_degraded", "clocks_stuck", "fault_recurring", "qualifying", "qualify_failed", "qualify_slow",
    "vgpu_unlicensed", "memory_unaccounted", "persistence_off", "query_failed", "driver_not_loaded",
    "driver_mismatch", "cuda_init_failed", "driver_lockup", "nvswitch_fault", "no_permission",
    "misinstalled", "paused",
    "gpu_missing", "probes_unavailable", "visible_devices_masks", "visible_devices_invalid", "no_visible_devices",
    "device_out_of_range", "torch_miscounts", "torch_without_cuda",
]  # fmt: skip

REPAIRABLE_HARDWARE_REASONS: tuple[ReasonName, ...] = ("gpu_lost", "reset_required", "xid_fault", "ecc_uncorrectable")
# No reset or reboot ends these, so seeing one again after a reboot is not a new fault.
_LASTING_HARDWARE_REASONS: tuple[ReasonName, ...] = ("row_remap_failed", "memory_unrepairable", "qualify_failed")
HARDWARE_REASONS = (*REPAIRABLE_HARDWARE_REASONS, *_LASTING_HARDWARE_REASONS)


@dataclass(frozen=True)
class Reason:
    scope: Scope
    effect: Effect
    action: Action  # the usual one; a rule may know better
    meaning: str
    remedy: str  # in general terms; a condition's fix has the particulars
    # Traits: what is special about a reason. Code asks for these, and not for the reason's name.
    spares_gpus: bool = False  # it is the node's, and changes no GPU's state
    about_absent_gpus: bool = False  # it makes the node unfit, but none of the GPUs that are present
    requested: bool = False  # someone asked for it, so it is no news
    found_by_probes: bool = False  # it is over only once a probe has passed
    gpu_is_gone: bool = False  # nothing else that is read from the GPU means anything
    stops_others: bool = False  # it can make NVML and cuInit fail for the whole node
    last_resort: bool = False  # it is dropped once another condition makes the GPU unavailable
    explained_by: tuple[ReasonName, ...] = ()  # it is dropped while one of these holds
    refuses_work: bool = False  # it becomes unavailable once probes fail too
    users_own: bool = False  # in `doctor`, a user can deal with it alone
    symptom: bool = False  # in `doctor`, a sick GPU would explain it


# fmt: off
REASONS: dict[ReasonName, Reason] = {
    "exclusive_mode": Reason(
        "gpu", "notice", "none", "Compute mode is exclusive-process, so a second process is refused.",
        "Nothing if that is intended; else set the default mode with nvidia-smi -c 0."),
    "exclusive_held": Reason(
        "gpu", "busy", "none", "The GPU is in exclusive-process mode and something holds it.",
        "Wait for the holder, end it, or use another GPU.",
        users_own=True),
    "memory_full": Reason(
        "gpu", "busy", "none", "Work leaves too little memory for a new context.",
        "Wait for the work, end it, or use another GPU.",
        users_own=True),
    "compute_prohibited": Reason(
        "gpu", "unavailable", "configure", "Compute mode is prohibited, so no process may use the GPU.",
        "Set the default mode with nvidia-smi -c 0."),
    "mig_no_instances": Reason(
        "gpu", "unavailable", "configure", "MIG is on and there is no compute instance.",
        "Create MIG instances, or turn MIG off."),
    "mig_change_pending": Reason(
        "gpu", "degraded", "configure", "The current and pending MIG modes differ.",
        "Reset the GPU to apply the change, or reboot if it is passed through to a virtual machine."),
    "config_mismatch": Reason(
        "gpu", "degraded", "configure", "Compute mode or MIG mode differs from the expect.* settings.",
        "Set the expected mode, or change the setting."),
    "probe_failed": Reason(
        "gpu", "unavailable", "investigate",
        "Two CUDA probes in a row failed, or one gave a wrong result. The GPU is only degraded while "
        "another of its MIG instances works.",
        "Run check, which names the CUDA error and its fix, and read the kernel log.",
        found_by_probes=True),
    "cuda_invisible": Reason(
        "gpu", "unavailable", "investigate", "NVML lists the GPU and CUDA doesn't.",
        "Check its device file, the container's or cgroup's device list, and the kernel log.",
        found_by_probes=True),
    "driver_hung": Reason(
        "both", "unavailable", "reboot",
        "An NVML call is past poll.timeout (four times that at start-up). Node-wide before any GPU answered.",
        "Drain the node and reboot it."),
    "gpu_lost": Reason(
        "gpu", "unavailable", "reboot",
        "The GPU fell off the bus or lost its PCIe link, or NVML has lost it or doesn't list it.",
        "If the action is configure, the card is fine and check names the cause. Otherwise drain the node and "
        "power-cycle it; reseat or replace the card if that happens again.",
        gpu_is_gone=True, stops_others=True),
    "reset_required": Reason(
        "gpu", "unavailable", "reset", "The driver asks for a GPU reset or a reboot.",
        "End the GPU's jobs and reset it, or reboot if the action says so.",
        stops_others=True),
    "xid_fault": Reason(
        "gpu", "unavailable", "reset", "A critical Xid has not cleared.",
        "End the GPU's jobs and reset it, or reboot if the action says so."),
    "fabric_not_ready": Reason(
        "both", "unavailable", "configure",
        "The NVSwitch fabric isn't up. Node-wide when cuInit gives error 802 on every GPU.",
        "Start Fabric Manager where the NVSwitches are: on this node, its hypervisor or the rack's switch trays. "
        "A confidential GPU must be set ready."),
    "row_remap_failed": Reason(
        "gpu", "unavailable", "replace", "A faulty memory row could not be replaced by a spare.",
        "Take the GPU out of service and send it back."),
    "memory_unrepairable": Reason(
        "gpu", "unavailable", "replace", "SRAM errors passed NVIDIA's limit, or memory is marked beyond repair.",
        "Take the GPU out of service and send it back."),
    "row_remap_pending": Reason(
        "gpu", "degraded", "reset", "A repair (of a memory row, page, bank or channel, or a TPC) awaits a reset.",
        "Reset the GPU once its jobs have ended."),
    "ecc_uncorrectable": Reason(
        "gpu", "degraded", "reset", "There were uncorrected ECC errors since the driver loaded.",
        "Reset the GPU once its jobs have ended."),
    "thermal_slowdown": Reason(
        "gpu", "degraded", "investigate", "Heat holds the clocks down.",
        "Check fans, airflow and the inlet temperature."),
    "power_brake": Reason(
        "gpu", "degraded", "investigate", "The power supply's brake signal holds the clocks down.",
        "Check the power supplies and the GPU's power cables."),
    "pcie_degraded": Reason(
        "gpu", "degraded", "investigate",
        "The PCIe link is narrower than it was, or narrower or slower than its slot and its same-model neighbours.",
        "Power-cycle the node; reseat the card and its riser if the lanes stay away."),
    "nvlink_down": Reason(
        "gpu", "degraded", "investigate",
        "Fewer NVLinks are up than before, than expect.nvlinks, or than on its same-model neighbours.",
        "Reset the GPU; check the bridge or baseboard if the links stay down.",
        explained_by=("fabric_not_ready",)),
    "fabric_degraded": Reason(
        "gpu", "degraded", "investigate", "The NVSwitch fabric works for this GPU, but with limited capacity.",
        "Find the links or switches that are down; reset the GPU once they are back."),
    "clocks_stuck": Reason(
        "gpu", "degraded", "investigate",
        "Under load the GPU stays below a third of its top clock, and the driver gives no reason.",
        "Remove any clock lock; else cut the machine's mains power for a minute."),
    "fault_recurring": Reason(
        "gpu", "degraded", "investigate",
        "This card had three hardware faults in 7 days, with a repair or reboot between each.",
        "Take the GPU out of service. After a repair, a pass of gpu-health-exporter qualify starts the count again."),
    "qualifying": Reason(
        "gpu", "busy", "none", "The qualify command is testing the GPU.",
        "Wait. It gives way to a job, to probe --reserved and to pause.",
        requested=True, users_own=True),
    "qualify_failed": Reason(
        "gpu", "unavailable", "investigate",
        "The card failed qualify, and has not passed it since. That outlasts a reboot, and ends with clear.",
        "Keep the GPU out of service until it is repaired and passes gpu-health-exporter qualify, or send it back."),
    "qualify_slow": Reason(
        "gpu", "degraded", "investigate",
        "In its last qualify the card was 20% slower than its same-model neighbours or than it used to be.",
        "Check its cooling, power and slot, then run gpu-health-exporter qualify again."),
    "vgpu_unlicensed": Reason(
        "gpu", "degraded", "configure",
        "A vGPU guest lacks its licence, so it is slowed. It is unavailable once probes fail too.",
        "Restart nvidia-gridd, and check its token and the licence server.",
        refuses_work=True),
    "memory_unaccounted": Reason(
        "gpu", "degraded", "investigate",
        "For a minute, memory is in use that no process explains, though the host's processes can be seen.",
        "End whatever still holds the device file, or reset the GPU."),
    "persistence_off": Reason(
        "gpu", "notice", "configure", "Persistence mode is off, so each first CUDA call takes seconds.",
        "Enable nvidia-persistenced."),
    "query_failed": Reason(
        "both", "unknown", "investigate",
        "NVML's readings are stale, or it gives errors that no other reason explains, for one GPU or the node.",
        "Try nvidia-smi on the host; restart the exporter's container if the host is fine.",
        last_resort=True),
    "driver_not_loaded": Reason(
        "node", "unavailable", "configure", "The kernel module isn't loaded, or NVML isn't installed.",
        "Run check, which names the cause if the kernel log has it; else modprobe nvidia says why it won't load."),
    "driver_mismatch": Reason(
        "node", "unavailable", "reboot", "The NVML library and the loaded kernel module differ in version.",
        "Reboot, or reload the NVIDIA modules."),
    "cuda_init_failed": Reason(
        "node", "unavailable", "investigate", "cuInit fails in the same way on every GPU, though NVML answers.",
        "Run check: each CUDA error has its own fix.",
        found_by_probes=True, users_own=True),
    "driver_lockup": Reason(
        "node", "degraded", "investigate", "Within fault.hold, the kernel saw a lockup or hung task in NVIDIA code.",
        "Read the stack in the kernel log; reboot if it repeats."),
    "nvswitch_fault": Reason(
        "node", "degraded", "reboot", "An NVSwitch logged a fatal SXid.",
        "Drain the node and reboot it."),
    "no_permission": Reason(
        "both", "unknown", "configure",
        "The exporter may not open the NVIDIA device files, or has too little privilege to see a GPU's MIG instances.",
        "Give its user, unit or container access to /dev/nvidia*; in the chart, set privileged to true."),
    "misinstalled": Reason(
        "both", "unknown", "configure",
        "The exporter's pod lacks the driver's libraries or some of the GPUs, or runs on a node that has none.",
        "Run check in the pod, which names the chart's value to change."),
    "paused": Reason(
        "node", "unknown", "none", "The exporter has let go of the driver on request.",
        "Run gpu-health-exporter resume when the work is done.",
        requested=True),
    "gpu_missing": Reason(
        "node", "unavailable", "reboot",
        "There are fewer GPUs than expect.gpus, or a card that had a fault did not come back from the reboot. "
        "It changes no GPU's state.",
        "Power-cycle the node; reseat or replace the card if it stays away.",
        spares_gpus=True, about_absent_gpus=True),
    "probes_unavailable": Reason(
        "node", "notice", "configure",
        "Probes can't run: libcuda, its JIT or a device file is missing, or no process can be started.",
        "Install the driver's CUDA libraries; give a container the compute capability.",
        spares_gpus=True, users_own=True),
    "visible_devices_masks": Reason(
        "doctor", "notice", "none", "CUDA_VISIBLE_DEVICES hides or renumbers GPUs.",
        "Address devices as cuda:0 upwards, not by nvidia-smi's numbers."),
    "visible_devices_invalid": Reason(
        "doctor", "degraded", "configure", "CUDA drops an entry of CUDA_VISIBLE_DEVICES, and all after it.",
        "Correct the variable.",
        users_own=True),
    "no_visible_devices": Reason(
        "doctor", "unavailable", "configure", "CUDA sees no device in this environment.",
        "Ask the scheduler for a GPU, or correct CUDA_VISIBLE_DEVICES.",
        users_own=True, symptom=True),
    "device_out_of_range": Reason(
        "doctor", "unavailable", "configure", "The device asked about is past the last one that CUDA sees.",
        "Use a lower number, or ask for more GPUs.",
        users_own=True, symptom=True),
    "torch_miscounts": Reason(
        "doctor", "unavailable", "configure", "PyTorch counts other devices than the driver does.",
        "Upgrade PyTorch to 2.0 or later, or use indices in CUDA_VISIBLE_DEVICES.",
        users_own=True, symptom=True),
    "torch_without_cuda": Reason(
        "doctor", "unavailable", "configure", "That interpreter has no PyTorch that can use CUDA.",
        "Install a CUDA build of PyTorch that this driver supports.",
        users_own=True),
}
# fmt: on
