"""Steps that many fixes share. They name a GPU by its PCI address, which stays right when indices shift.

They are written for bare metal, and for a condition that stands alone. `fitting` adapts them to the machine, and
`agreement` to the other conditions.
"""

from gpu_health.model.facts import Identity
from gpu_health.model.policy import Policy
from gpu_health.model.reasons import Action
from gpu_health.model.verdicts import Step


class Reset(Step):
    """A step that resets one GPU."""


class BusReset(Reset):
    """One that resets its PCIe bus, where the usual function-level reset isn't enough."""


class HandsOn(Step):
    """A step that needs the physical machine."""


REBOOT = Step("Drain the node, then reboot it", "sudo reboot")
REBOOT_IF_IT_REPEATS = Step("Reboot if it repeats")
POWER_CYCLE = Step("Drain the node and power-cycle it; if that happens again, reseat or replace the card")
SEND_BACK = Step("Take the GPU out of service and send it back, with this report", "sudo nvidia-bug-report.sh")
# A search for NVRM alone would hide the kernel's own lines about the PCIe link and the module.
READ_KERNEL_LOG = Step("Look for the cause in the kernel log", "sudo dmesg -T | grep -iE 'NVRM|nvidia|AER'")
CONNECT_POWER = HandsOn("Shut the machine down, and connect every power cable of the card")
INSTALL_LIBRARIES = Step(
    "Install the driver's CUDA libraries. A container needs NVIDIA_DRIVER_CAPABILITIES=utility,compute"
)
DROP_STUBS = Step("Take the toolkit's stubs folder off LD_LIBRARY_PATH")
RAISE_LIMITS = Step("Check the exporter's limits on memory and processes")
DROP_EXPECT_MIG = Step("This GPU has no MIG, so take expect.mig out of this node's settings")
LIST_GPUS_ON_THE_HOST = Step("Try this on the host", "nvidia-smi -L")
RESTART_OURSELVES = Step("If it works, restart the exporter's container or service; the GPUs are not at fault")
ALLOW_DEVICES = Step("Add this user to their group, or allow them in the unit or container. See", "ls -l /dev/nvidia*")
GIVE_ACCESS = Step("Give the exporter's user or container this GPU's device file, and /dev/nvidia-caps for MIG")
SHOW_INSTANCES = Step(
    "Let the exporter open the files in /dev/nvidia-caps. A container needs --privileged and "
    "NVIDIA_MIG_MONITOR_DEVICES=all"
)
ALLOW_THE_FILE = Step("If it is there, allow it in the exporter's unit or container, and restart that")
CHECK_CONTAINERS_DEVICES = Step(
    "Check that this container was given the device files, and restart it if it has lost them", "ls -l /dev/nvidia*"
)
CHECK_CONTAINERS_UVM = Step(
    "If this file is missing here but not on the host, restart the container", "ls -l /dev/nvidia-uvm"
)
LIFT_ADDRESS_LIMIT = Step("Lift any such limit (ulimit -v, or a unit's LimitAS). See the limit", "ulimit -v")
FLUSH_PAGE_CACHE = Step(
    "The GPU's memory is the system's, and the page cache may hold it. Flush that",
    "sudo sh -c 'sync && echo 3 > /proc/sys/vm/drop_caches'",
)
USE_WSL_LIBRARIES = Step(
    "Install the NVIDIA driver on Windows only, and remove any inside WSL. Its libraries must come first",
    "export LD_LIBRARY_PATH=/usr/lib/wsl/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}",
)


def expect_fewer(count: int) -> Step:
    return Step(f"If this is a container that was given only some GPUs, set --expect.gpus={count} and do no more")


def name(gpu: Identity) -> str:
    return gpu.address or str(gpu.index)


def smi(gpu: Identity, arguments: str) -> str:
    return f"nvidia-smi -i {name(gpu)} {arguments}"


def exporter(command: str, policy: Policy) -> str:
    return f"sudo gpu-health-exporter {command}{policy.state_flag}"


def paused(command: str, policy: Policy) -> str:
    """For a command that would fail while we have the driver open."""
    return f"{exporter('pause', policy)} -- {command}"


def reset(gpu: Identity, policy: Policy, then_clear: bool = False, bus: bool = False) -> Step:
    clear = f" && {exporter('clear', policy)} --gpus {name(gpu)}" if then_clear else ""
    if bus:
        return BusReset("Once the GPU's jobs have ended, reset its bus", paused(smi(gpu, "-r bus"), policy) + clear)
    return Reset("Once the GPU's jobs have ended, reset it", paused(smi(gpu, "-r"), policy) + clear)


def recover(action: Action, gpu: Identity, policy: Policy, then_clear: bool, bus: bool = False) -> Step:
    return REBOOT if action == "reboot" else reset(gpu, policy, then_clear, bus)
