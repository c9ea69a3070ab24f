"""What an alert tells the person who gets it about each reason.

The catalogue defines when a reason applies. These texts say what has happened and how it affects users, for someone
who has never read the settings. The alert names the GPU or node just before the text, so "it" means that GPU or node.
The evidence follows the text.
"""

from gpu_health.model.reasons import REASONS

WHAT_HAPPENED = {
    "exclusive_mode": "It is in exclusive-process mode, so it refuses a second process.",
    "exclusive_held": "One process holds it in exclusive mode, so every other process is refused.",
    "memory_full": "Its memory is full, so new processes fail with out of memory.",
    "compute_prohibited": "Its compute mode is set to prohibited, so every CUDA process is refused.",
    "mig_no_instances": "MIG is on but has no instance, so jobs see a GPU and fail on their first CUDA call.",
    "mig_change_pending": "MIG was switched on or off, and the change won't apply until the GPU is reset.",
    "config_mismatch": "Its compute mode or MIG mode is not the one that this node should have.",
    "probe_failed": "A small CUDA test program failed on it, and jobs will fail in the same way.",
    "cuda_invisible": "nvidia-smi lists it, but CUDA programs can't find it.",
    "driver_hung": "The NVIDIA driver has stopped answering. nvidia-smi and jobs are likely to hang too.",
    "gpu_lost": "It has dropped off the PCIe bus, or the driver can't reach it. Any work on it is lost.",
    "reset_required": "The driver has met an error that it can't recover from without a reset or a reboot.",
    "xid_fault": "The driver reported a critical error, and the GPU has not recovered from it.",
    "fabric_not_ready": "The NVSwitch fabric is not up, so CUDA programs can't start.",
    "row_remap_failed": "Part of its memory is faulty and could not be replaced by a spare. No reset cures that.",
    "memory_unrepairable": "Its memory has errors beyond repair. No reset cures that.",
    "row_remap_pending": "It found faulty memory, which it will replace with a spare at its next reset.",
    "ecc_uncorrectable": "Its memory had an error that ECC could not correct. A job that used it may have died.",
    "thermal_slowdown": "It is too hot and has lowered its clocks, so jobs run slowly.",
    "power_brake": "The power supply has forced its clocks down, so jobs run slowly.",
    "pcie_degraded": "Its PCIe link is narrower or slower than it should be, so copies to and from it are slow.",
    "nvlink_down": "Some of its NVLinks are down, so multi-GPU jobs run slowly or fail.",
    "fabric_degraded": "Its NVSwitch fabric has lost capacity, so multi-GPU jobs run slowly.",
    "clocks_stuck": "Under load it stays below a third of its top clock, for no known reason, so jobs run slowly.",
    "fault_recurring": "This card has had at least three faults in 7 days. Resets and reboots have not cured it.",
    "qualifying": "Someone is testing it at full load with gpu-health-exporter qualify.",
    "qualify_failed": "It gave wrong data or errors in a deep test, so jobs may crash or compute wrong results.",
    "qualify_slow": "In a deep test it was much slower than identical GPUs, than it used to be, or than it is rated.",
    "vgpu_unlicensed": "This virtual GPU has no licence, so the driver slows it down and may refuse work.",
    "memory_unaccounted": "Some of its memory is in use although no process owns it, so jobs get less of it.",
    "persistence_off": "Persistence mode is off, so each job takes seconds longer to start.",
    "query_failed": "The driver gives the exporter errors or no fresh readings, so a fault could go unseen.",
    "driver_not_loaded": "The NVIDIA driver is not loaded or not installed.",
    "driver_mismatch": "The driver's libraries and its kernel module differ in version, as they do after an upgrade.",
    "cuda_init_failed": "CUDA fails to start on every GPU, although nvidia-smi works.",
    "driver_lockup": "The kernel reported a CPU or a task stuck in the NVIDIA driver. A hang often follows.",
    "nvswitch_fault": "An NVSwitch reported a fatal error, so multi-GPU jobs may fail or hang.",
    "no_permission": "The exporter is denied access to the NVIDIA devices or MIG instances, so faults could go unseen.",
    "misinstalled": "The exporter's pod was not given the driver or the GPUs, so a fault could go unseen.",
    "paused": "Someone paused the exporter and has not resumed it, so a fault could go unseen.",
    "gpu_missing": "The node has fewer GPUs than it should. The remaining GPUs may still work.",
    "probes_unavailable": "The exporter can't run its CUDA test, so a GPU that fails only in CUDA looks ready.",
}  # fmt: skip

# The fix is the catalogue's remedy, unless that names a command by its short name or needs over two dashboard lines.
WHAT_TO_DO = {str(name): reason.remedy for name, reason in REASONS.items() if reason.scope != "doctor"} | {
    "gpu_lost": "Drain and power-cycle the node. If the action is configure, run gpu-health-exporter check instead.",
    "driver_not_loaded": "Run gpu-health-exporter check on the node; else modprobe nvidia says why it won't load.",
    "fabric_not_ready": "Start Fabric Manager where the NVSwitches are. Set a confidential GPU's state to ready.",
    "cuda_init_failed": "Run gpu-health-exporter check on the node: each CUDA error has its own fix.",
    "probe_failed": "Run gpu-health-exporter check on the node for this error's fix, and read the kernel log.",
}
