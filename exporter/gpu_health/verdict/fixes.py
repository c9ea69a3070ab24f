"""The steps that many fixes share.

A step names a GPU by its PCI address, which stays the same when the indices change. Each step is written for bare
metal, and as if there were no other condition. `machine_fixes` adapts the steps to the machine, and `agreement` adapts
them to the other conditions.
"""

from gpu_health.model.facts import Identity
from gpu_health.model.reasons import Action
from gpu_health.model.verdicts import Step, exporter_line

REBOOT = Step("Drain the node, then reboot it", "reboot", needs_root=True, repair="reboot")
REBOOT_IF_IT_REPEATS = Step("Reboot if this happens again", repair="reboot_if_it_repeats")
POWER_CYCLE = Step(
    "Drain the node and power-cycle it. If the fault comes back, reseat or replace the card", repair="power_cycle"
)
SEND_BACK = Step(
    "Take the GPU out of service, and send it back to the vendor with a bug report",
    "nvidia-bug-report.sh",
    "driver",
    needs_root=True,
)
# A search for NVRM alone would hide the kernel's own lines about the PCIe link and the module.
READ_KERNEL_LOG = Step(
    "Look for the cause in the kernel log", "dmesg -T | grep -iE 'NVRM|nvidia|AER'", needs_root=True, needs_shell=True
)
CONNECT_POWER = Step("Shut the machine down, and connect every power cable of the card", repair="hands_on")
INSTALL_LIBRARIES = Step(
    "Install the driver's CUDA libraries. A container needs NVIDIA_DRIVER_CAPABILITIES=utility,compute"
)
DROP_STUBS = Step("Remove the CUDA toolkit's stubs folder from LD_LIBRARY_PATH")
RAISE_LIMITS = Step("Check the exporter's limits on memory and processes")
DROP_EXPECT_MIG = Step("This GPU does not support MIG, so remove expect.mig from this node's settings")
LIST_GPUS_ON_THE_HOST = Step("See whether nvidia-smi works on the host", "nvidia-smi -L", "driver")
RESTART_EXPORTER = Step("If nvidia-smi works, the GPUs are fine, so restart the exporter's container or service")
CHECK_DEVICE_FILES = Step(
    "Check that the device files exist, and that this user is allowed to open them",
    "ls -l /dev/nvidia*",
    "beside_exporter",
    needs_shell=True,
)
ALLOW_DEVICES = CHECK_DEVICE_FILES.with_text(
    "Add this user to the group of the device files, or allow the files in the systemd unit or container. To list "
    "the files"
)
GIVE_ACCESS = Step(
    "Give the exporter's user or container access to this GPU's device file, and for MIG to /dev/nvidia-caps"
)
SHOW_INSTANCES = Step(
    "Let the exporter open the files in /dev/nvidia-caps. A container needs --privileged and "
    "NVIDIA_MIG_MONITOR_DEVICES=all"
)
ALLOW_THE_FILE = Step(
    "If the file exists, allow it in the exporter's systemd unit or container, then restart the exporter"
)
CHECK_CONTAINERS_DEVICES = CHECK_DEVICE_FILES.with_text(
    "Check that this container has the device files. If it has lost them, restart the container"
)
CHECK_CONTAINERS_UVM = Step(
    "If /dev/nvidia-uvm exists on the host but not here, restart the container",
    "ls -l /dev/nvidia-uvm",
    "beside_exporter",
)
LIFT_ADDRESS_LIMIT = Step(
    "Remove any limit on virtual memory (ulimit -v, or LimitAS in a systemd unit). To see the limit",
    "ulimit -v",
    "beside_exporter",
    needs_shell=True,
)
FLUSH_PAGE_CACHE = Step(
    "This GPU shares the system's memory, which the page cache may have filled. Flush the page cache",
    "sh -c 'sync && echo 3 > /proc/sys/vm/drop_caches'",
    needs_root=True,
)
USE_WSL_LIBRARIES = Step(
    "Install the NVIDIA driver on Windows only, and remove any driver inside WSL. Then put the Windows driver's "
    "libraries first",
    "export LD_LIBRARY_PATH=/usr/lib/wsl/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}",
)


def expect_fewer(count: int) -> Step:
    return Step(
        f"If this container was given only some of the GPUs, set --expect.gpus={count} and skip the other steps"
    )


def name(gpu: Identity) -> str:
    """Returns the name that commands use for the GPU: its PCI address, or else its index."""
    return gpu.address or str(gpu.index)


def smi(text: str, gpu: Identity, arguments: str, needs_root: bool = False) -> Step:
    """Returns a step that runs nvidia-smi on one GPU."""
    return Step(text, f"nvidia-smi -i {name(gpu)} {arguments}", "gpu", needs_root=needs_root)


def exporter(text: str, subcommand: str, gpus: str = "") -> Step:
    """Returns a step that runs one of the exporter's own subcommands."""
    return Step(text, subcommand, "exporter", needs_root=True, gpus=gpus)


def paused(step: Step) -> Step:
    """Makes a step run while the exporter is paused. Only root may pause the exporter."""
    return step._replace(needs_root=True, needs_pause=True)


def reset(gpu: Identity, then_clear: bool = False, bus: bool = False) -> Step:
    """Returns the step that resets a GPU, or its bus, while the exporter is paused."""
    if bus:
        step = smi("Once the GPU's jobs have ended, reset the GPU's PCIe bus", gpu, "-r bus")
    else:
        step = smi("Once the GPU's jobs have ended, reset it", gpu, "-r")
    return paused(step)._replace(repair="bus_reset" if bus else "reset", then_clear=then_clear, gpus=name(gpu))


def recover(action: Action, gpu: Identity, then_clear: bool, bus: bool = False) -> Step:
    """Returns a reboot if the action is `reboot`, and otherwise a reset."""
    return REBOOT if action == "reboot" else reset(gpu, then_clear, bus)


def pause_and_resume(step: Step, program: str, state_flag: str) -> tuple[str, str]:
    """Returns the command lines that pause and resume the exporter around a step.

    They are for a step that runs outside the exporter's container, and so can't be wrapped in the `pause` command.
    """
    pause = f"{exporter_line(program, 'pause', state_flag)} --for 10m"
    return pause, exporter_line(program, "resume", state_flag) + step.clear_suffix(program, state_flag)
