"""Finds the kernel messages that are about GPUs, and turns them into records.

Any user can choose a process's name, and some kernel messages start with that name, so a user could imitate the driver.
To prevent this, messages that start with a process's name are filtered out first. Also, every phrase that is searched
for inside a message is longer than the 15 characters that a name can have.
"""

from __future__ import annotations

import re
from typing import Literal

from gpu_health.common.text import printable
from gpu_health.model import xids
from gpu_health.model.facts import MAX_GPUS, CauseName, DriverEvent, KernelEvent, KernelRecord, NoteName
from gpu_health.model.kernel_causes import BAR_UNASSIGNED, KERNEL_CAUSES

# A BAR is an address range of a PCI device. BARs 0 to 4 are a GPU's memory. The other ranges are I/O ports, a ROM, or a
# bridge's windows.
_BAR = re.compile(
    r"pci (?P<address>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.0): BAR (?P<bar>[0-4])"
    r"(?:: (?P<before>failed to assign|assigned) \[mem | \[mem [^\]]*\]: (?P<after>failed to assign|assigned))"
)

_STALLS: dict[DriverEvent, re.Pattern[str]] = {
    "soft_lockup": re.compile(
        r"(?:(?:NMI )?watchdog: )?BUG: soft lockup - CPU#\d+ stuck for \d+s! \[(.{0,64}):(\d{1,10})\]", re.DOTALL
    ),
    "hung_task": re.compile(r"INFO: task (.{0,64}):(\d{1,10}) blocked (?:in I/O wait )?for more than \d+ s", re.DOTALL),
}
# The names of NVIDIA's processes and kernel threads. The kernel cuts most names at 15 characters.
_NVIDIA_TASK = re.compile(
    r"nvidia|nvidia-(smi|modeset/(kthread_q|deferred_close_kthread_q)?|persiste|cuda-mps|containe|device-p|powerd"
    r"|gridd|vgpu-mgr|imex)|irq/\d+-(s-)?nvidia|nv_(queue|open_q|mem_pool_scr(ubber_queue)?)"
    r"|nv-(hostengine|fabricmanage)|nvc:\[driver\]|UVM (GPU\d+ (BH|KC)|global queue?|deferred re(lease queue)?)"
    r"|dcgmi|dcgm-exporter|cache_mgr_(main|event)"
)
# One frame of a stack. A frame that starts with "? " is old data on the stack, so it does not match.
_FRAME = re.compile(
    r"\s*(RIP: \w+:|pc : |lr : )?(\[<[0-9a-f]+>\] +)*[\w.]+\+0x[0-9a-f]+/0x[0-9a-f]+( \[(?P<module>\w+)[ \]])?"
)
_END_OF_REPORT = re.compile(r"\s*</TASK>|(rcu: )?INFO: |WARNING: |BUG: |Sending NMI|Showing ")
_REPORT_LINES, _REPORT_SECONDS = 120, 5

_ADDRESS = r"(?P<domain>[0-9a-fA-F]{4,8}):(?P<bus>[0-9a-fA-F]{2}):(?P<device>[0-9a-fA-F]{2})(?:\.(?P<function>[0-7]))?"
_ANY_ADDRESS = re.compile(rf"(?<![0-9a-fA-F]){_ADDRESS}")
# Matches a line that starts with a process's name. The pattern finds the text that the kernel prints after the name.
# No part of such a line is trusted. For example, the line for a segfault ends with a file name that a user can choose.
_STARTS_WITH_A_NAME = re.compile(
    r".{0,15}(\[\d+\]:? | \(\d+\)[: ]|/\d+: potentially| invoked oom-killer|: (page allocation|vmalloc))", re.DOTALL
)
_NCCL_SEGFAULT = re.compile(r".{0,15}\[\d+\]: segfault at .{0,100} in libnccl\.so")

_XID = re.compile(
    rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}[^)]*\): (?P<code>\d{{1,10}})(?:,|$)(?: pid='?(?P<pid>\d{{1,10}}))?"
)
_XID_PROCESS_NAME = re.compile(r"name=.{0,15}, ", re.DOTALL)
_SXID = re.compile(
    r"nvidia-nvswitch\d*: SXid \(PCI:(?P<switch>[0-9a-fA-F:.]{1,20})\): (?P<code>\d{1,10}), *(?P<fatal>Fatal)?"
)
_FIRST_WORD = re.compile(r"NETIR_LINK.*\(0x([0-9a-f]{8})")
# NVIDIA's catalogue says to ignore two kinds of Xid 149, although they are logged as Fatal. Bits 20 to 25 of the first
# hexadecimal value in the message give the kind.
_HARMLESS_149 = (0x26, 0x28)
_RECOVERY_ACTION = re.compile(r"recovery action changed from .* to 0x([0-9a-fA-F]{1,8})\b")
_VERSION = re.compile(r"version\s+(?:NVRM: )?(\d+\.\d+(?:\.\d+)?)")
# Matches the severity of a PCIe error, in the words of the kernel's handler or of the firmware's handler.
_PCIE_ERROR = re.compile(
    r"\S+ \S+ .*?Uncorrect(?:ed|able) \((?P<harmless>Non-)?Fatal\)"
    r"|(\{\d+\})?\[Hardware Error\]: event severity: (?:(?P<recoverable>recoverable)|fatal)"
)
_PCIE_REPORT_SECONDS = 5

# The first pattern that matches the start of a line gives the kind of the record. A PCI address in the line is taken as
# the GPU's address.
_LINES: dict[KernelEvent | NoteName | Literal["driver_loaded"], str] = {
    "driver_loaded": r"NVRM: loading NVIDIA UNIX",
    "api_mismatch": r"NVRM: API mismatch",
    "init_failed": r"NVRM: .*RmInitAdapter failed",
    "fallen_off_bus": r"NVRM: .*fallen off the bus",
    "lost": r"NVRM: .*(NV_ERR_GPU_IS_LOST|GPU lost from the bus|GPU is lost, skipping)"
    r"|nvidia \S+ Unable to change power state from .*device inaccessible",
    "reboot_required": r"(NVRM|nvidia-uvm): .*requiring os reboot",
    "reset_required": r"NVRM: .*(NV_ERR_RESET_REQUIRED|needs to be reset|GPU ([Rr]eset [Rr]equired|marked for reset))",
    "pcie_unrecovered": r"nvidia \S+ (AER: |DPC: )?(can't recover|[Dd]evice recovery failed|device has no AER-aware)",
    "peermem_invalid_context": r"nvidia-peermem.*ERROR detected invalid context",
    "nic_power": r"mlx5_.*Detected insufficient power on the PCIe slot",
    "nic_overheat": r"mlx5_.*Cable error, High Temperature",
}
_PATTERNS = {kind: re.compile(pattern, re.DOTALL) for kind, pattern in _LINES.items()}
_CAUSES = {CauseName(name): re.compile(row.pattern, re.DOTALL) for name, row in KERNEL_CAUSES.items() if row.pattern}
# Most lines match none of the patterns in KERNEL_CAUSES. One combined pattern rejects those lines faster.
_ANY_CAUSE = re.compile("|".join(found.pattern.replace("?P<detail>", "") for found in _CAUSES.values()), re.DOTALL)
_INIT_CODE = re.compile(r"RmInitAdapter failed! \((0x[0-9a-f]{1,8}:0x[0-9a-f]{1,8}:\d{1,6})\)")


class AddressSpaceTracker:
    """Tracks the PCI devices that the kernel could not give address space. A later try often succeeds."""

    def __init__(self) -> None:
        self._unassigned: dict[str, set[str]] = {}

    def parse(self, text: str, at: float) -> KernelRecord | None:
        """Returns a record if the line says that a BAR failed, or that a device's last failed BAR is now assigned."""
        if not (match := _BAR.match(text)):
            return None
        address = match["address"]
        if "assigned" not in (match["before"], match["after"]):
            if address not in self._unassigned and len(self._unassigned) >= MAX_GPUS:
                return None
            self._unassigned.setdefault(address, set()).add(match["bar"])
            return KernelRecord(BAR_UNASSIGNED, at, address)
        if address not in self._unassigned:
            return None
        self._unassigned[address].discard(match["bar"])
        if self._unassigned[address]:
            return None
        del self._unassigned[address]
        return KernelRecord("bars_assigned", at, address)


class StallTracker:
    """Decides whether a stall (a soft lockup or a hung task) is in NVIDIA's code.

    A stall is in NVIDIA's code if the stack in the kernel's report has a frame from an NVIDIA module. If the report has
    no stack, the task must have the exact name of one of NVIDIA's processes or threads.
    """

    def __init__(self) -> None:
        self._stall: KernelRecord | None = None  # the stall whose report is being read
        self._lines_left = 0
        # True if the task has one of NVIDIA's names, and no frame of its stack has been read yet.
        self.awaits_stack = False

    def parse(self, text: str, at: float) -> KernelRecord | None:
        """Reads one line, and returns a stall once that stall is known to be in NVIDIA's code.

        A line that starts a new report also ends the previous report, so the result may be the previous stall.
        """
        for kind, pattern in _STALLS.items():
            if match := pattern.match(text):
                earlier = self.end_report()
                self.awaits_stack = bool(_NVIDIA_TASK.fullmatch(match[1]))
                # The names of users' tasks are private, so they are not kept.
                name = printable(match[1], 32) if self.awaits_stack else ""
                self._stall, self._lines_left = KernelRecord(kind, at, pid=int(match[2]), detail=name), _REPORT_LINES
                return earlier
        if not (stall := self._stall):
            return None
        self._lines_left -= 1
        if self._lines_left < 0 or at - stall.at > _REPORT_SECONDS or _END_OF_REPORT.match(text):
            return self.end_report()
        if frame := _FRAME.match(text):
            self.awaits_stack = False
            if (frame["module"] or "").partition("_")[0] == "nvidia":
                self._stall = None
                return stall
        return None

    def end_report(self) -> KernelRecord | None:
        """Ends the current report. Returns its stall if there was no stack and the task has one of NVIDIA's names."""
        stall = self._stall if self.awaits_stack else None
        self._stall, self.awaits_stack = None, False
        return stall


def _address(match: re.Match[str] | None) -> str:
    if match is None:
        return ""
    return f"{int(match['domain'], 16):04x}:{match['bus']}:{match['device']}.{match['function'] or 0}".lower()


def is_fatal(xid: int, text: str) -> bool:
    """Returns whether the text of an Xid's kernel message makes the Xid critical.

    Some Xids are critical only if their message matches a pattern, which is the `grade` in the table of Xids. For every
    other Xid, the answer is False.
    """
    if not (grade := xids.lookup(xid).grade):
        return False
    driver_text = _XID_PROCESS_NAME.sub("", text, count=1)
    if xid == 149 and (word := _FIRST_WORD.search(driver_text)) and int(word[1], 16) >> 20 & 0x3F in _HARMLESS_149:
        return False
    return bool(re.search(grade.pattern, driver_text))


def _xid(text: str, at: float) -> KernelRecord | None:
    if not (match := _XID.match(text)):
        return None
    code = int(match["code"])
    action = _RECOVERY_ACTION.search(text) if code == 154 else None
    pid = int(match["pid"]) if match["pid"] else None
    fatal = is_fatal(code, text)
    return KernelRecord("xid", at, _address(match), code, fatal, int(action[1], 16) if action else None, pid)


def _cause(text: str, at: float) -> KernelRecord | None:
    for name, pattern in _CAUSES.items() if _ANY_CAUSE.match(text) else ():
        if match := pattern.match(text):
            # A line about a kernel module has no PCI address. Text that looks like one is a process's name.
            address = "" if KERNEL_CAUSES[name].stage == "module" else _address(_ANY_ADDRESS.search(text))
            return KernelRecord(name, at, address, detail=match.groupdict().get("detail") or "")
    return None


def _parse_line(text: str, at: float) -> KernelRecord | None:
    if text.startswith("NVRM: Xid"):
        return _xid(text, at)
    if match := _SXID.match(text):
        return KernelRecord("sxid", at, code=int(match["code"]), fatal=bool(match["fatal"]), detail=match["switch"])
    for kind, pattern in _PATTERNS.items():
        if pattern.match(text):
            if kind == "api_mismatch":
                return KernelRecord(kind, at, detail=" ".join(_VERSION.findall(text)[-2:]))
            code = _INIT_CODE.search(text)
            return KernelRecord(kind, at, _address(_ANY_ADDRESS.search(text)), detail=code[1] if code else "")
    return _cause(text, at)


def is_driver_line(text: str) -> bool:
    """Returns whether the NVIDIA driver wrote this line."""
    return text.startswith(("NVRM: ", "nvidia ", "nvidia-")) and not _STARTS_WITH_A_NAME.match(text)


class KernelLines:
    """Parses kernel messages in order.

    It keeps state, because the meaning of a stall, a PCIe error or a failed BAR is clear only after several messages.
    """

    def __init__(self) -> None:
        self.stalls = StallTracker()
        self._bars = AddressSpaceTracker()
        self._harmless_pcie_error_at: float | None = None

    def parse(self, text: str, at: float) -> KernelRecord | None:
        if _STARTS_WITH_A_NAME.match(text):
            return KernelRecord("nccl_segfault", at) if _NCCL_SEGFAULT.match(text) else None
        if ("Fatal)" in text or "event severity" in text) and (error := _PCIE_ERROR.match(text)):
            self._harmless_pcie_error_at = at if error["harmless"] or error["recoverable"] else None
        if not text.startswith(("NVRM: ", "nvidia ", "nvidia-", "mlx5_")):
            return self.stalls.parse(text, at) or self._bars.parse(text, at) or _cause(text, at)
        record = _parse_line(text, at)
        # The driver has no handler for PCIe errors, so the kernel reports a failed recovery even after a non-fatal
        # error. That report is ignored.
        if record and record.kind == "pcie_unrecovered" and self._harmless_pcie_error_at is not None:
            return record if at - self._harmless_pcie_error_at > _PCIE_REPORT_SECONDS else None
        return record
