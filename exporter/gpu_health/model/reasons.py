"""The catalogue of reasons. The reference in the docs and the texts of the alerts are generated from it."""

from dataclasses import dataclass
from typing import Literal

Effect = Literal["unavailable", "unknown", "degraded", "busy", "notice"]
Action = Literal["none", "configure", "investigate", "reset", "reboot", "replace"]
REPAIR_ACTIONS: tuple[Action, ...] = ("replace", "reboot", "reset")  # the most drastic comes first
Scope = Literal["gpu", "node", "both", "doctor"]

# A test checks this list against the catalogue, and mypy checks every use against this list.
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
# No reset or reboot ends these reasons, so seeing one again after a reboot is not a new fault.
_LASTING_HARDWARE_REASONS: tuple[ReasonName, ...] = ("row_remap_failed", "memory_unrepairable", "qualify_failed")
HARDWARE_REASONS = (*REPAIRABLE_HARDWARE_REASONS, *_LASTING_HARDWARE_REASONS)


@dataclass(frozen=True)
class Reason:
    """What all conditions with one reason have in common."""

    scope: Scope
    effect: Effect
    action: Action  # the usual action; a rule may choose another
    meaning: str
    remedy: str  # general advice; the fix of each condition has the details
    # The traits below say what is special about a reason. Code tests a trait, and not the reason's name.
    spares_gpus: bool = False  # the condition belongs to the node, and changes no GPU's state
    about_absent_gpus: bool = False  # the condition makes the node unfit, but not the GPUs that are present
    requested: bool = False  # a command such as `pause` caused the condition, so it is not a problem to report
    found_by_probes: bool = False  # the condition ends only when a probe has passed
    gpu_is_gone: bool = False  # the GPU's other readings have no meaning
    stops_others: bool = False  # the condition can make NVML and cuInit fail for the whole node
    last_resort: bool = False  # the condition is dropped if another condition makes the GPU unavailable
    explained_by: tuple[ReasonName, ...] = ()  # the condition is dropped while one of these reasons applies
    refuses_work: bool = False  # the effect becomes "unavailable" if probes fail too
    users_own: bool = False  # in `doctor`, a user can fix this without an admin
    symptom: bool = False  # in `doctor`, a broken GPU would explain this condition
    names_processes: bool = False  # the message or the fix may name a user's process, job or pod


# fmt: off
REASONS: dict[ReasonName, Reason] = {
    "exclusive_mode": Reason(
        "gpu", "notice", "none", "Compute mode is exclusive-process, so a second process is refused.",
        "If that is intended, do nothing. Otherwise set the default mode with nvidia-smi -c 0."),
    "exclusive_held": Reason(
        "gpu", "busy", "none", "The GPU is in exclusive-process mode, and a process is using it.",
        "Wait for that process, end it, or use another GPU.",
        users_own=True, names_processes=True),
    "memory_full": Reason(
        "gpu", "busy", "none", "Running jobs leave too little memory for a new CUDA context.",
        "Wait for those jobs, end them, or use another GPU.",
        users_own=True, names_processes=True),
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
        "Two CUDA probes in a row failed, or one gave a wrong result. If another MIG instance of the GPU still "
        "works, the GPU is only degraded.",
        "Run check, which names the CUDA error and its fix, and read the kernel log.",
        found_by_probes=True),
    "cuda_invisible": Reason(
        "gpu", "unavailable", "investigate", "NVML lists the GPU, but CUDA doesn't.",
        "Check the GPU's device file, the device list of the container or cgroup, and the kernel log.",
        found_by_probes=True),
    "driver_hung": Reason(
        "both", "unavailable", "reboot",
        "An NVML call has not returned within poll.timeout (four times as long at start-up). If no GPU has answered "
        "yet, the condition applies to the whole node.",
        "Drain the node and reboot it."),
    "gpu_lost": Reason(
        "gpu", "unavailable", "reboot",
        "The GPU fell off the bus or lost its PCIe link, or NVML has lost it or doesn't list it.",
        "If the condition's action is configure, the card is fine, and the check command names the cause. Otherwise "
        "drain the node and power-cycle it. If the fault comes back, reseat or replace the card.",
        gpu_is_gone=True, stops_others=True),
    "reset_required": Reason(
        "gpu", "unavailable", "reset", "The driver asks for a GPU reset or a reboot.",
        "End the GPU's jobs and reset the GPU. If the condition's action is reboot, reboot the node instead.",
        stops_others=True),
    "xid_fault": Reason(
        "gpu", "unavailable", "reset", "The GPU has had a critical Xid, and is not yet known to have recovered.",
        "End the GPU's jobs and reset the GPU. If the condition's action is reboot, reboot the node instead."),
    "fabric_not_ready": Reason(
        "both", "unavailable", "configure",
        "The NVSwitch fabric is not ready. If cuInit gives error 802 on every GPU, the condition applies to the "
        "whole node.",
        "Start Fabric Manager where the NVSwitches are: on this node, its hypervisor or the rack's switch trays. "
        "The state of a confidential GPU must be set to ready."),
    "row_remap_failed": Reason(
        "gpu", "unavailable", "replace", "A faulty memory row could not be replaced by a spare.",
        "Take the GPU out of service, and send it back to the vendor."),
    "memory_unrepairable": Reason(
        "gpu", "unavailable", "replace", "SRAM errors exceed NVIDIA's limit, or the driver marks the memory as "
                                         "beyond repair.",
        "Take the GPU out of service, and send it back to the vendor."),
    "row_remap_pending": Reason(
        "gpu", "degraded", "reset", "The repair of a memory row, page, bank or channel, or of a TPC, needs a reset.",
        "Reset the GPU once its jobs have ended."),
    "ecc_uncorrectable": Reason(
        "gpu", "degraded", "reset", "There were uncorrected ECC errors since the driver loaded.",
        "Reset the GPU once its jobs have ended."),
    "thermal_slowdown": Reason(
        "gpu", "degraded", "investigate", "The GPU has lowered its clocks because of heat.",
        "Check fans, airflow and the inlet temperature."),
    "power_brake": Reason(
        "gpu", "degraded", "investigate",
        "The power supply has told the GPU to use less power (the power brake), so the GPU runs slowly.",
        "Check the power supplies and the GPU's power cables."),
    "pcie_degraded": Reason(
        "gpu", "degraded", "investigate",
        "The PCIe link has fewer lanes than before. Or it is narrower or slower than the links of other GPUs of the "
        "same model, although its slot allows more.",
        "Power-cycle the node. If lanes are still missing, reseat the card and its riser."),
    "nvlink_down": Reason(
        "gpu", "degraded", "investigate",
        "Too few NVLinks are up, compared with the GPU's earlier number, with expect.nvlinks, or with other GPUs of "
        "the same model.",
        "Reset the GPU. If the links stay down, check the bridge or the baseboard.",
        explained_by=("fabric_not_ready",)),
    "fabric_degraded": Reason(
        "gpu", "degraded", "investigate", "The NVSwitch fabric works for this GPU, but with limited capacity.",
        "Find the links or switches that are down. When they work again, reset the GPU."),
    "clocks_stuck": Reason(
        "gpu", "degraded", "investigate",
        "Under load the GPU stays below a third of its top clock, and the driver gives no reason.",
        "Remove any lock on the clocks. If that doesn't help, disconnect the machine's power for a minute."),
    "fault_recurring": Reason(
        "gpu", "degraded", "investigate",
        "This card had at least three hardware faults in 7 days, despite repairs or reboots in between.",
        "Take the GPU out of service. After a repair, run gpu-health-exporter qualify. Only a pass, or clear "
        "--recurring, starts the fault count again."),
    "qualifying": Reason(
        "gpu", "busy", "none", "The qualify command is testing the GPU.",
        "Wait. The test stops by itself if a job needs the GPU, or if someone runs pause or probe --reserved.",
        requested=True, users_own=True),
    "qualify_failed": Reason(
        "gpu", "unavailable", "investigate",
        "The card failed qualify, and has not passed it since. A reboot does not end this condition, but the clear "
        "command does.",
        "Keep the GPU out of service until it is repaired and passes gpu-health-exporter qualify, or send it back."),
    "qualify_slow": Reason(
        "gpu", "degraded", "investigate",
        "In its last qualify test, the card was at least 20% slower than other GPUs of the same model, or than it "
        "used to be. Or it was far below its own ratings, or its copies with a peer were slow.",
        "Check the card's cooling, power and slot, then run gpu-health-exporter qualify again."),
    "vgpu_unlicensed": Reason(
        "gpu", "degraded", "configure",
        "A vGPU guest has no licence, so the driver slows it down. If probes fail too, the GPU is unavailable.",
        "Restart nvidia-gridd, and check its token and the licence server.",
        refuses_work=True),
    "memory_unaccounted": Reason(
        "gpu", "degraded", "investigate",
        "GPU memory has been in use for at least a minute, but no listed process explains it. This is reported only "
        "if the exporter can see the host's processes.",
        "End the process that still has the device file open, or reset the GPU."),
    "persistence_off": Reason(
        "gpu", "notice", "configure", "Persistence mode is off, so a program's first CUDA call can take seconds.",
        "Enable nvidia-persistenced."),
    "query_failed": Reason(
        "both", "unknown", "investigate",
        "For one GPU or the whole node, NVML's readings are stale, or NVML gives errors that no other reason explains.",
        "Run nvidia-smi on the host. If it works there, restart the exporter's container.",
        last_resort=True),
    "driver_not_loaded": Reason(
        "node", "unavailable", "configure", "The kernel module isn't loaded, or NVML isn't installed.",
        "Run check, which names the cause if the kernel log has it. Otherwise modprobe nvidia says why the module "
        "does not load."),
    "driver_mismatch": Reason(
        "node", "unavailable", "reboot", "The NVML library and the loaded kernel module differ in version.",
        "Reboot, or reload the NVIDIA modules."),
    "cuda_init_failed": Reason(
        "node", "unavailable", "investigate", "cuInit fails in the same way on every GPU, though NVML answers.",
        "Run check, which names the CUDA error and its fix.",
        found_by_probes=True, users_own=True),
    "driver_lockup": Reason(
        "node", "degraded", "investigate", "The kernel has reported a lockup or a hung task in NVIDIA code, less "
                                           "than fault.hold ago.",
        "Read the stack trace in the kernel log. Reboot if this happens again.",
        names_processes=True),
    "nvswitch_fault": Reason(
        "node", "degraded", "reboot", "An NVSwitch logged a fatal SXid.",
        "Drain the node and reboot it."),
    "no_permission": Reason(
        "both", "unknown", "configure",
        "The exporter is not allowed to open the NVIDIA device files, or to see a GPU's MIG instances.",
        "Give the exporter's user, unit or container access to /dev/nvidia*. In the chart, set privileged to true."),
    "misinstalled": Reason(
        "both", "unknown", "configure",
        "The exporter's pod lacks the driver's libraries or some of the GPUs, or runs on a node without GPUs.",
        "Run check in the pod, which names the chart's value to change."),
    "paused": Reason(
        "node", "unknown", "none", "Someone has paused the exporter, so it does not use the driver.",
        "Run gpu-health-exporter resume when the maintenance is done.",
        requested=True),
    "gpu_missing": Reason(
        "node", "unavailable", "reboot",
        "There are fewer GPUs than expect.gpus, or a card that had a fault did not come back after the reboot. The "
        "other GPUs keep their states.",
        "Power-cycle the node. If the card is still missing, reseat or replace it.",
        spares_gpus=True, about_absent_gpus=True),
    "probes_unavailable": Reason(
        "node", "notice", "configure",
        "Probes can't run: libcuda, its JIT compiler or a device file is missing, or no process can be started.",
        "Install the driver's CUDA libraries. A container needs the driver capability named compute.",
        spares_gpus=True, users_own=True),
    "visible_devices_masks": Reason(
        "doctor", "notice", "none", "CUDA_VISIBLE_DEVICES hides or renumbers GPUs.",
        "In your program, count the visible devices from cuda:0 upwards. Do not use nvidia-smi's numbers."),
    "visible_devices_invalid": Reason(
        "doctor", "degraded", "configure", "CUDA ignores an entry of CUDA_VISIBLE_DEVICES, and all entries after it.",
        "Correct the variable.",
        users_own=True),
    "no_visible_devices": Reason(
        "doctor", "unavailable", "configure", "CUDA sees no device in this environment.",
        "Ask the scheduler for a GPU, or correct CUDA_VISIBLE_DEVICES.",
        users_own=True, symptom=True),
    "device_out_of_range": Reason(
        "doctor", "unavailable", "configure", "The requested device number is higher than that of the last device "
                                              "that CUDA sees.",
        "Use a lower number, or ask for more GPUs.",
        users_own=True, symptom=True),
    "torch_miscounts": Reason(
        "doctor", "unavailable", "configure", "PyTorch and the driver count a different number of devices.",
        "Upgrade PyTorch to 2.0 or later, or use indices in CUDA_VISIBLE_DEVICES.",
        users_own=True, symptom=True),
    "torch_without_cuda": Reason(
        "doctor", "unavailable", "configure", "The Python interpreter has no PyTorch that can use CUDA.",
        "Install a CUDA build of PyTorch that this driver supports.",
        users_own=True),
}
# fmt: on
