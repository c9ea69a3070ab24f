"""The table of reasons why the driver or a GPU never started, by what the kernel log says. Each cause is one row.

Any user can choose the name of a process, and such names appear in the kernel log. So each pattern needs a fixed phrase
that is longer than the 15 characters of a process name. A `detail` group may match only text such as a version number,
because the detail is shown as the driver's own words.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from gpu_health.model.facts import CauseName
from gpu_health.model.reasons import Action
from gpu_health.model.verdicts import Step

Stage = Literal[
    "boot",  # the kernel sets up the PCI bus
    "module",  # the kernel loads the nvidia module; the line names no GPU
    "probe",  # the module binds to each card; it prints its "loading" line only after this stage
    "start",  # the driver starts a GPU, and tries again each time that a process opens the GPU
    "uvm",  # the kernel loads nvidia_uvm, which only CUDA needs
    "fabric",  # Fabric Manager opens the NVSwitches
]


class KernelCause(NamedTuple):
    """One row of the table: how the cause shows in the kernel log, what it means, and what to do."""

    name: str
    stage: Stage
    pattern: str  # matches from the start of a record; empty if the record is recognised elsewhere, or by `init_code`
    says: str  # the explanation; {detail} stands for the pattern's group of that name
    steps: tuple[Step, ...] = ()
    action: Action = "configure"  # for `reboot`, a power cycle is added after the steps
    guest_steps: tuple[Step, ...] = ()  # the steps for a virtual machine, if they differ
    init_code: str = ""  # the row also matches "RmInitAdapter failed! (CODE)" if CODE starts with this pattern
    declines: bool = False  # the driver ignores the card on purpose
    logged_once: bool = False  # the line appears only once, so it also explains attempts that fail much later


_DETAIL = r"(?P<detail>\d{3}\.[\dx.]{1,10}[\dx])"
_WRONG_KERNEL = r"(version magic '|disagrees about version of symbol|no symbol version for|Unknown symbol \w)"

_CLOSED_MODULE = Step("Install the driver with its proprietary kernel module instead of the open one, then reboot")
_REINSTALL = Step(
    "Reinstall the driver, with all of its packages in the same version, then rebuild the initramfs and reboot"
)
_REBUILD = (
    Step("See which modules were built, and for which kernel", "dkms status", operator_task="read_driver_log"),
    Step("Install this kernel's headers, rebuild the driver's modules against them, then reboot"),
)
_MORE_ADDRESS_SPACE = (
    Step("In the firmware's setup, turn on Above 4G Decoding, enlarge the MMIO window and turn off CSM"),
    Step("If that isn't enough, boot with pci=realloc, or with pci=realloc=off if the kernel already reallocates"),
)
_MORE_GUEST_ADDRESS_SPACE = (
    Step("On the hypervisor, boot this virtual machine with UEFI, and give it 64-bit MMIO space for all of its GPUs"),
)
_CC_MODE = "Set the GPU's confidential computing mode to {} from the host, with NVIDIA's gpu-admin-tools, then reboot"
_NAME_THE_CARD = Step("See which card it is", "lspci -nn -d 10de:")

# If several rows match, the first is used. So lines that name their GPU come first, then other lines, then vague ones.
# fmt: off
_TABLE = (
    KernelCause(
        "needs_open_module", "probe", r"NVRM: The NVIDIA .*requires use of the NVIDIA open kernel modules",
        "The GPU works only with NVIDIA's open kernel module, but the proprietary module is installed. The card is "
        "fine.",
        (Step("Install the driver with the open kernel module (nvidia-open, or the package that ends in -open), "
              "then reboot"),)),
    KernelCause(
        "needs_closed_module", "probe", r"NVRM: The NVIDIA v?GPU .*is not supported by\s+(NVRM: )?open\s",
        "NVIDIA's open kernel module doesn't support this GPU. The card is fine.",
        (_CLOSED_MODULE,), declines=True),
    KernelCause(
        "open_module_opt_in", "start", r"NVRM: Open nvidia\.ko is only ready for use on Data Center GPUs",
        "By default, this release of the open kernel module accepts only data centre GPUs. The card is fine.",
        (Step("Install a newer driver, or set the module's option NVreg_OpenRmEnableUnsupportedGpus=1, "
              "then rebuild the initramfs and reboot"),),
        logged_once=True),
    KernelCause(
        "unsupported", "probe", r"NVRM: The NVIDIA v?GPU .*is not supported by",
        "This release of the driver doesn't support this GPU. The card is fine.",
        (_NAME_THE_CARD, Step("Install a driver that supports the card, then reboot. A new card needs a newer "
                              "release. A vGPU needs the guest driver that matches the host's driver")),
        declines=True),
    KernelCause(
        "excluded", "probe", r"NVRM: GPU \S+ (Excluded GPU \S* ?successfully|open\(\) not permitted for excluded)",
        "The module's option NVreg_ExcludedGpus hides this GPU.",
        (Step("Find where the option is set", "grep -rsE 'ExcludedGpus|GpuBlacklist' /etc/modprobe.d /proc/cmdline",
              needs_shell=True),
         Step("Unless that is intended, remove the GPU from that list, then rebuild the initramfs and reboot")),
        declines=True),
    KernelCause(
        "power_cable", "start", r"NVRM: .*does not have the necessary power cables",
        "The GPU's power cables are not all connected.",
        (Step("Shut the machine down, and connect every power cable of that card"),),
        guest_steps=(Step("Ask the host's admin to connect every power cable of that card"),),
        init_code=r"0x\w+:0x1c:"),
    KernelCause(
        "bar_invalid", "probe",
        r"NVRM: This (PCI I/O region assigned to your NVIDIA device is invalid|is a 64-bit BAR mapped above)"
        r"|nvidia \S+ (can't enable device: BAR \d|BAR \d \[[^\]]*\]: not (assigned|claimed); can't enable device)",
        "One of the GPU's BARs (the address ranges through which the driver reaches the GPU) got no usable PCI "
        "address space.",
        _MORE_ADDRESS_SPACE, guest_steps=_MORE_GUEST_ADDRESS_SPACE, logged_once=True),
    KernelCause(
        "fallen_off_bus", "probe", "",
        "The kernel log says that the GPU has fallen off the bus.",
        action="reboot"),
    KernelCause(
        "memory_not_movable", "start", r"NVRM: Failing GPU memory onlining as the onlining zone",
        "The kernel adds the GPU's memory to the wrong memory zone.",
        (Step("Boot with memhp_default_state=online_movable, and remove any udev rule that brings memory online"),)),
    KernelCause(
        "being_unbound", "start",
        r"NVRM: (GPU \S+ Open failed as GPU is locked for unbind|Attempting to remove .*with non-zero usage count)",
        "The GPU is being unbound from the driver, which can't finish while a process has the GPU open.",
        (Step("End the processes that have the GPU open",
              "fuser -v /dev/nvidia*", needs_root=True, needs_shell=True),)),
    KernelCause(
        "no_interrupt", "start",
        r"NVRM: GPU \S+ (No interrupts of any type|Tried to get IRQ \d+, but another|request_irq\(\) failed)",
        "The GPU got no interrupt.",
        (Step("Remove pci=nomsi from the kernel's options and NVreg_EnableMSI=0 from the module's, then reboot"),
         Step("If neither is set, update the machine's firmware, or try another slot")),
        guest_steps=(Step("On the hypervisor, turn on interrupt remapping, and give this virtual machine MSI"),),
        init_code=r"0x\w+:0x4[56]:"),
    KernelCause(
        "firmware_missing", "start",
        r"nvidia \S+ Direct firmware load for nvidia/\S+ failed|NVRM: .{0,60}No firmware image found",
        "The driver can't find its GSP firmware file.",
        (Step("Look for the file in the folder that is named after the driver's version",
              "ls /lib/firmware/nvidia", "driver"),
         _REINSTALL),
        init_code="0x61:"),
    KernelCause(
        "firmware_mismatch", "start", rf"NVRM: .{{0,80}}GSP firmware image version mismatch: got version {_DETAIL}",
        "The GSP firmware file has version {detail}, but the kernel module has another version.",
        (_REINSTALL,)),
    KernelCause(
        "confidential_mode_on", "start", r"NVRM: .{0,80}CPU does not support confidential compute",
        "The GPU is in confidential computing mode, but this is not a confidential virtual machine.",
        (Step(_CC_MODE.format("off")),)),
    KernelCause(
        "confidential_mode_off", "start", r"NVRM: .{0,80}GPU confidential compute capability is not enabled",
        "This is a confidential virtual machine, but the GPU is not in confidential computing mode.",
        (Step(_CC_MODE.format("on")),)),
    KernelCause(
        "confidential_unsupported", "start", r"NVRM: .{0,80}GPU does not support confidential compute",
        "Confidential computing is on, but this GPU has no such mode.",
        (Step("Use the GPU in a machine that is not confidential"),)),
    KernelCause(
        "not_reset", "start", r"NVRM: .{0,80}unexpected WPR2 already up",
        "The GPU's firmware is still running from an earlier use, so the GPU can't be started again.",
        action="reboot"),
    KernelCause(
        "legacy", "probe", rf"NVRM: The NVIDIA .*supported through the NVIDIA {_DETAIL} Legacy drivers",
        "This driver no longer supports this GPU model. Only the {detail} branch does. The card is fine.",
        (Step("Install the {detail} branch of the driver with its proprietary kernel module, then reboot"),),
        declines=True),
    KernelCause(
        "no_irq_assigned", "probe", r"NVRM: Can't find an IRQ for your NVIDIA card",
        "The machine's firmware gave the GPU no interrupt.",
        (Step("In the firmware's setup, turn on Assign IRQ to VGA and turn off Plug & Play OS"),),
        guest_steps=(Step("On the hypervisor, give the passed-through GPU an interrupt"),)),
    KernelCause(
        "registers_taken", "probe", r"NVRM: request_mem_region failed for",
        "Another driver, such as a framebuffer driver, has claimed the GPU's registers.",
        (Step("Find that driver, which is listed under the card's address", "cat /proc/iomem", needs_root=True),
         Step("Blacklist that driver, then rebuild the initramfs and reboot"))),
    KernelCause(
        "bar_resize_failed", "probe",
        r"NVRM: (FATAL: Failed to re-allocate BAR1|Fatal Error while attempting to resize PCIe BARs)",
        "The driver tried to enlarge the GPU's BAR1 address range and failed, so the GPU now has no BAR1 range.",
        (Step("Set the module's option NVreg_EnableResizableBar=0, then rebuild the initramfs and reboot"),)),
    KernelCause(
        "bar_unassigned", "boot", "",
        "The kernel found no PCI address space for one of the GPU's BARs (the address ranges through which the "
        "driver reaches the GPU).",
        _MORE_ADDRESS_SPACE, guest_steps=_MORE_GUEST_ADDRESS_SPACE, logged_once=True),
    KernelCause(
        "legacy_ignored", "probe", r"NVRM: ignoring the legacy GPU",
        "This driver no longer supports this GPU model. The card is fine.",
        (_NAME_THE_CARD, Step("Install the last branch of the driver that supports the card, then reboot")),
        declines=True),
    KernelCause(
        "not_enabled", "probe", r"NVRM: (pci_enable_device failed|failed to wait for bar firewall)",
        "The GPU didn't answer when the driver tried to enable it.",
        action="reboot"),
    KernelCause(
        "vbios_unreadable", "start", r"NVRM: (GPU \S+ )?[Ff]ailed to copy vbios to system memory",
        "The driver can't read the GPU's video BIOS, which it gets through the machine's firmware.",
        (Step("Update the machine's firmware. On a laptop, also turn the discrete GPU on in the firmware's setup"),),
        guest_steps=(Step("On the hypervisor, give the passed-through GPU a copy of its ROM"),)),
    KernelCause(
        "out_of_memory", "start", "",
        "The driver ran out of memory while it started the GPU.",
        (Step("See how much memory the machine has free", "free -h"),
         Step("Free some memory, and keep the GPUs initialised from boot onwards",
              "systemctl enable --now nvidia-persistenced",
              needs_root=True, operator_task="restart_driver")),
        init_code=r"0x\w+:0x51:"),
    KernelCause(
        "firmware_failed", "start", "",
        "The GPU's GSP firmware didn't start.",
        action="reboot", init_code="0x62:"),
    KernelCause(
        "other_driver", "module", r"NVRM: The NVIDIA probe routine was not called for",
        "Another driver had taken the GPUs before the nvidia module loaded.",
        (Step("See which driver that is", "lspci -k -d 10de:"),
         Step("Unless that is intended, blacklist that driver, then rebuild the initramfs and reboot"))),
    KernelCause(
        "wrong_kernel", "module", rf"nvidia: {_WRONG_KERNEL}|module nvidia: .gnu.linkonce.this_module section size",
        "The nvidia module was built for another kernel.",
        _REBUILD),
    KernelCause(
        "blacklisted", "module", r"Module nvidia is (black|deny)listed",
        "The kernel's command line forbids the nvidia module.",
        (Step("Remove nvidia from module_blacklist= in the boot loader's settings, then reboot"),)),
    KernelCause(
        "branch_tracking", "module", r"(traps: )?Missing ENDBR: (_nv\d+rm\+|\S+\+0x\S+ \[nvidia\])",
        "The nvidia module was not built for the kernel's indirect branch tracking.",
        (Step("Install a newer driver, or boot with ibt=off"),)),
    KernelCause(
        "bad_option", "module", r"nvidia: `.{0,200}' (invalid|too large) for parameter `NVreg_",
        "The kernel refused the value of one of the nvidia module's options.",
        (Step("Find where the options are set", "grep -rs NVreg_ /etc/modprobe.d /proc/cmdline"),
         Step("Correct the option that the kernel log names, then rebuild the initramfs and reboot"))),
    KernelCause(
        "unsigned", "module",
        r"Loading of (unsigned module|module with (unavailable key|unsupported crypto)) is rejected"
        r"|Lockdown: (.{0,15}: )?(unsigned module loading|Loading of unsigned modules?) is restricted",
        "The kernel refused a module because of its signature, as it does under Secure Boot. modprobe can't help.",
        (Step("See who signed the module, if anyone", "modinfo -F signer nvidia", "driver"),
         Step("Install your distribution's signed module. Or enrol your own signing key with mokutil --import, "
              "and confirm the key on the console at the next boot"))),
    KernelCause(
        "stale_headers", "module", r"(module: )?x86/modules: (Skipping i|I)nvalid relocation target, existing value",
        "The kernel refused a module that was built with headers that do not exactly match this kernel.",
        (Step("Remove this kernel's headers and install them again, rebuild the driver's modules, then reboot"),)),
    KernelCause(
        "uvm_blacklisted", "uvm", r"Module nvidia_uvm is (black|deny)listed",
        "The kernel's command line forbids nvidia_uvm, which CUDA needs.",
        (Step("Remove nvidia_uvm from module_blacklist= in the boot loader's settings, then reboot"),)),
    KernelCause(
        "uvm_misfit", "uvm", rf"nvidia_uvm: {_WRONG_KERNEL}",
        "nvidia_uvm can't load, because it was built for another kernel or another version of the driver.",
        _REBUILD),
    KernelCause(
        "fabric_manager_mismatch", "fabric", rf"nvidia-nvswitch: Version mismatch, .*user version {_DETAIL}",
        "Fabric Manager has version {detail}, but the driver has another version.",
        (Step("Install Fabric Manager in exactly the same version as the driver, then start it",
              "systemctl restart nvidia-fabricmanager", needs_root=True, operator_task="restart_driver"),)),
)
# fmt: on

KERNEL_CAUSES: dict[str, KernelCause] = {cause.name: cause for cause in _TABLE}
BAR_UNASSIGNED, EXCLUDED = CauseName("bar_unassigned"), CauseName("excluded")
