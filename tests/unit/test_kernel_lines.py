"""The kernel's lines, as drivers of each age print them."""

import pytest

from gpu_health.sources.kernel_lines import KernelLines
from gpu_health.sources.kmsg import parse_record

GPU = "0000:3b:00.0"
XID = "NVRM: Xid (PCI:0000:3b:00): "
LOCKUP = "watchdog: BUG: soft lockup - CPU#3 stuck for 23s! [{}:812]"


def kinds(*lines):
    parser = KernelLines()
    records = [*(parser.parse(line, 1.0) for line in lines), parser.stalls.end_report()]
    return [record.kind for record in records if record]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("NVRM: Xid (0000:3B:00): 14, Channel 00000001", {"kind": "xid", "address": GPU, "code": 14, "pid": None}),
        (XID + "31, pid=77, Ch 00000010, intr 10000000", {"code": 31, "pid": 77}),
        (XID + "79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.", {"kind": "xid", "code": 79}),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:03 GPU-CI:00): 43, pid=5, name=a, Ch 8", {"address": GPU, "code": 43}),
        ("NVRM: Xid (PCI:00010000:3b:00): 13, x", {"address": "10000:3b:00.0"}),
        (XID + "45, pid=5, name=a, Ch 1 caused by previous Xid 149", {"code": 45}),
        (XID + "145, RLW_SRC_TRACK Fatal XC0 i0 Link 00", {"fatal": True}),
        (XID + "145, pid=5, name=a Fatal b, RLW_RXPIPE Nonfatal XC0 i0 Link 13", {"fatal": False}),
        (XID + "13, pid=5, name=Fatal, Graphics Exception", {"fatal": False}),
        (XID + "154, GPU recovery action changed from 0x4 (Drain) to 0x1 (Reset Required)", {"recovery_action": 1}),
        ("nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 2", {"kind": "sxid", "fatal": False}),
        (f"NVRM: The NVIDIA GPU {GPU}\nNVRM: (PCI ID: 10de:26b5) has\nNVRM: fallen off the bus", {"address": GPU}),
        ("NVRM: RmInitAdapter failed! (0x26:0xffff:1375)", {"kind": "init_failed", "address": ""}),
        ("NVRM: API mismatch: the client has the version 535.54.03, but\nNVRM: this kernel module has the version "
         "530.30.02.  Please", {"detail": "535.54.03 530.30.02"}),
        ("NVRM: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] (0x62)", {"kind": "reset_required"}),
        ("NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  580.65.06", {"kind": "driver_loaded"}),
        (XID + "149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 01 (0x021425c6 0x00000000)", {"fatal": True}),
        (XID + "149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 01 (0x026425c6 0x00000000)", {"fatal": False}),
        (XID + "145, pid=5, name= Fatal , text of a later driver", {"fatal": False}),
        (XID + "94, pid=5, name=a, Contained: SM (0x1). RST: No, D-RST: No", {"fatal": False}),
        (XID + "94, pid=5, name=RST: Yes, Contained: SM (0x1). RST: No, D-RST: No", {"fatal": False}),
        (XID + "94, pid=5, name=a, Contained: PMU. RST: Yes, D-RST: No", {"fatal": True}),
        (XID + "94, Contained: DED CBC (0x1, 0x0). RST: No, D-RST: Yes", {"fatal": True}),
        (XID + "94, GSP-RISCV instance 0 unknown fatal error", {"fatal": True}),
        (XID + "182, PCIE_RESET_FAILURE: Classification: 2, Recommendation: Perform SBR", {"fatal": True}),
        (XID + "182, Possible PCIE_RESET_FAILURE: Classification: 0, Recommendation: Unknown", {"fatal": False}),
        ("NVRM: GPU0 nvAssertFailedNoLog: Assertion failed: GPU marked for reset @ kernel_gsp.c:2607",
         {"kind": "reset_required", "address": ""}),
        ("NVRM: Check failed: GPU lost from the bus [NV_ERR_GPU_IS_LOST]", {"kind": "lost", "address": ""}),
        (f"nvidia {GPU}: Unable to change power state from D3cold to D0, device inaccessible", {"kind": "lost"}),
        ("NVRM: uvm encountered global fatal error 0x60, requiring os reboot to recover.", {"kind": "reboot_required"}),
        (f"nvidia {GPU}: AER: can't recover (no error_detected callback)", {"address": GPU}),
        ("NVRM: The NVIDIA GT 710 GPU installed in this system is\nNVRM:  supported through the NVIDIA 470.xx Legacy "
         "drivers.", {"kind": "legacy"}),
    ],
)  # fmt: skip
def test_nvidias_lines(line, expected):
    assert vars(KernelLines().parse(line, 1.0)).items() >= expected.items()


def test_look_alikes():
    assert not kinds(
        "r8169 0000:05:00.0 eth0: RTL8168h, XID 541, IRQ 52",
        f"audit: comm={XID}79, forged",
        f"NVRM: GPU {GPU}: rm_init_adapter failed, device minor number 1",
        "NVRM: RmInitAdapter: Cannot initialize GSP firmware RM",
        "nvidia-modeset: Loading NVIDIA UNIX Open Kernel Mode Setting Driver",
        LOCKUP.format("my-nvidia-tool"),
        # A healthy H200 wrote these at boot.
        "nvidia: loading out-of-tree module taints kernel.",
        "nvidia-nvlink: Nvlink Core is being initialized, major device number 241",
        "NVRM: gpuClearFbhubPoisonIntrForBug2924523_GA100: FBHUB Interrupt detected. Clearing it.",
        "NVRM: Persistence mode is deprecated and will be removed in a future release. Please use nvidia-persistenced "
        "instead.",
    )


@pytest.mark.parametrize(
    "line",
    [
        f"NVRM: x[42]: segfault at 0 ip 0000 sp 0000 error 6 in {GPU} fallen off the bus[55d0+1000]",
        f"NVRM: \n[42]: segfault at 0 ip 0000 sp 0000 error 6 in {GPU} NV_ERR_RESET_REQUIRED[55d0+1000]",
        "NVRM: x[42]: unhandled signal 11 at 0 in RmInitAdapter failed[55d0+1000]",
        "INFO: task dcgm[42]: segfault at 0 ip 0 sp 0 error 6 in :1 blocked for more than 1 seconds[55d0+1000]",
        "mlx5_[42]: segfault at 0 ip 0 sp 0 error 6 in Cable error, High Temperature[55d0+1000]",
        f"NVRM: GPU {GPU}: the client 'Reset required' did something",
        LOCKUP.format("nvidia-smi2"),
        LOCKUP.format("dcgm_bench"),
        LOCKUP.format("nvidia-smi:1]"),
    ],
)
def test_a_processs_name_never_passes_for_the_drivers_words(line):
    assert not kinds(line)


@pytest.mark.parametrize(("severity", "expected"), [("Fatal", ["pcie_unrecovered"]), ("Non-Fatal", [])])
def test_only_a_fatal_pcie_error_loses_the_link(severity, expected):
    error = f"pcieport 0000:00:03.0: AER: Uncorrected ({severity}) error received: {GPU}"
    assert kinds(error, f"nvidia {GPU}: AER: can't recover (no error_detected callback)") == expected


def test_an_error_that_firmware_calls_recoverable_loses_no_link():
    assert not kinds("{1}[Hardware Error]: event severity: recoverable", f"nvidia {GPU}: AER: can't recover")


def test_a_stall_with_no_stack_goes_by_its_name():
    hung = "INFO: task nvc:[driver]:6218 blocked for more than 120 seconds."
    assert kinds(hung, LOCKUP.format("nvidia-modeset/"), LOCKUP.format("python")) == ["hung_task", "soft_lockup"]
    assert not kinds(LOCKUP.format("nvidia-smi"), " nfs_wait+0x1/0x2 [nfs]")
    assert not kinds(LOCKUP.format("python"), "x[1]: segfault at 0 in f+0x1/0x2 [nvidia][55d0+1000]")


def test_a_stall_is_nvidias_if_its_stack_is():
    frame, modules = " _nv013076rm+0x35/0x60 [nvidia]", "Modules linked in: nvidia_uvm(POE) nvidia(POE)"
    assert kinds(LOCKUP.format("python"), modules, frame, frame) == ["soft_lockup"]
    assert kinds(LOCKUP.format("nvidia-smi"), frame) == ["soft_lockup"]
    assert not kinds(LOCKUP.format("python"), modules, f" ?{frame}", " nfs_wait+0x1/0x2 [nfs]", " </TASK>", frame)


def test_record_format():
    assert parse_record(rb"12,7,1500000,c,caller=T1;a;b\x0ac\x5cx41") == (1, 7, 1.5, "a;b\nc\\x41")
    assert parse_record(b" SUBSYSTEM=pci") is None
