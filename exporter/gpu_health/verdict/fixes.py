"""Steps that many fixes share. They name a GPU by its PCI address, which stays right when indices shift.

They are written for bare metal, and for a condition that stands alone. `machine_fixes` adapts them to the machine,
and `agreement` to the other conditions.
"""

from gpu_health.model.facts import Identity
from gpu_health.model.reasons import Action
from gpu_health.model.verdicts import Step, exporter_line

REBOOT = Step("Drain the node, then reboot it", "reboot", needs_root=True, repair="reboot")
REBOOT_IF_IT_REPEATS = Step("Reboot if it repeats", repair="reboot_if_it_repeats")
POWER_CYCLE = Step(
    "Drain the node and power-cycle it; if that happens again, reseat or replace the card", repair="power_cycle"
)
SEND_BACK = Step(
    "Take the GPU out of service and send it back, with this report", "nvidia-bug-report.sh", "driver", needs_root=True
)
# A search for NVRM alone would hide the kernel's own lines about the PCIe link and the module.
READ_KERNEL_LOG = Step(
    "Look for the cause in the kernel log", "dmesg -T | grep -iE 'NVRM|nvidia|AER'", needs_root=True, needs_shell=True
)
CONNECT_POWER = Step("Shut the machine down, and connect every power cable of the card", repair="hands_on")
INSTALL_LIBRARIES = Step(
    "Install the driver's CUDA libraries. A container needs NVIDIA_DRIVER_CAPABILITIES=utility,compute"
)
DROP_STUBS = Step("Take the toolkit's stubs folder off LD_LIBRARY_PATH")
RAISE_LIMITS = Step("Check the exporter's limits on memory and processes")
DROP_EXPECT_MIG = Step("This GPU has no MIG, so take expect.mig out of this node's settings")
LIST_GPUS_ON_THE_HOST = Step("Try this on the host", "nvidia-smi -L", "driver")
RESTART_OURSELVES = Step("If it works, restart the exporter's container or service; the GPUs are not at fault")
CHECK_DEVICE_FILES = Step(
    "Check that the device files exist and may be opened here",
    "ls -l /dev/nvidia*",
    "beside_exporter",
    needs_shell=True,
)
ALLOW_DEVICES = CHECK_DEVICE_FILES.with_text(
    "Add this user to their group, or allow them in the unit or container. See"
)
GIVE_ACCESS = Step("Give the exporter's user or container this GPU's device file, and /dev/nvidia-caps for MIG")
SHOW_INSTANCES = Step(
    "Let the exporter open the files in /dev/nvidia-caps. A container needs --privileged and "
    "NVIDIA_MIG_MONITOR_DEVICES=all"
)
ALLOW_THE_FILE = Step("If it is there, allow it in the exporter's unit or container, and restart that")
CHECK_CONTAINERS_DEVICES = CHECK_DEVICE_FILES.with_text(
    "Check that this container was given the device files, and restart it if it has lost them"
)
CHECK_CONTAINERS_UVM = Step(
    "If this file is missing here but not on the host, restart the container",
    "ls -l /dev/nvidia-uvm",
    "beside_exporter",
)
LIFT_ADDRESS_LIMIT = Step(
    "Lift any such limit (ulimit -v, or a unit's LimitAS). See the limit",
    "ulimit -v",
    "beside_exporter",
    needs_shell=True,
)
FLUSH_PAGE_CACHE = Step(
    "The GPU's memory is the system's, and the page cache may hold it. Flush that",
    "sh -c 'sync && echo 3 > /proc/sys/vm/drop_caches'",
    needs_root=True,
)
USE_WSL_LIBRARIES = Step(
    "Install the NVIDIA driver on Windows only, and remove any inside WSL. Its libraries must come first",
    "export LD_LIBRARY_PATH=/usr/lib/wsl/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}",
)


def expect_fewer(count: int) -> Step:
    return Step(f"If this is a container that was given only some GPUs, set --expect.gpus={count} and do no more")


def name(gpu: Identity) -> str:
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
    if bus:
        step = smi("Once the GPU's jobs have ended, reset its bus", gpu, "-r bus")
    else:
        step = smi("Once the GPU's jobs have ended, reset it", gpu, "-r")
    return paused(step)._replace(repair="bus_reset" if bus else "reset", then_clear=then_clear, gpus=name(gpu))


def recover(action: Action, gpu: Identity, then_clear: bool, bus: bool = False) -> Step:
    return REBOOT if action == "reboot" else reset(gpu, then_clear, bus)


def pause_and_resume(step: Step, program: str, state_flag: str) -> tuple[str, str]:
    """Returns the lines to run before and after a step that needs a pause, but can't run where the exporter does."""
    pause = f"{exporter_line(program, 'pause', state_flag)} --for 10m"
    return pause, exporter_line(program, "resume", state_flag) + step.clear_suffix(program, state_flag)
