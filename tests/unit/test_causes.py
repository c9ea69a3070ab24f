"""From the kernel's lines and CUDA's errors to the cause, the fix and the action."""

import itertools
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from gpu_health.model.facts import (
    Driver,
    Facts,
    Fault,
    Gpu,
    Identity,
    Machine,
    PciDevice,
    Poll,
    ProbeFailure,
    ProbeRecord,
    Trouble,
    Usage,
)
from gpu_health.model.kernel_causes import KERNEL_CAUSES
from gpu_health.model.policy import Policy
from gpu_health.monitor.faults import FaultTracker, Moment
from gpu_health.monitor.state_format import Saved, decode, encode
from gpu_health.sources.kernel_lines import KernelLines
from gpu_health.sources.machine import read_machine
from gpu_health.verdict import cuda_causes, cuda_rules, memory
from gpu_health.verdict.judge import judge
from programs import ROOT, need

NOW = 5000.0
A, B = "0000:1a:00.0", "0000:3b:00.0"
LOADED = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  580.65.06"
CARD = f"NVRM: The NVIDIA GPU {B} (PCI ID: 10de:2b85)\nNVRM: installed in this system "
NO_CABLE = f"NVRM: GPU {B}: GPU does not have the necessary power cables connected."
BAD_BAR = f"NVRM: This PCI I/O region assigned to your NVIDIA device is invalid:\nNVRM: BAR1 is 0M @ 0x0 (PCI:{B})"
LEGACY = (
    "NVRM: The NVIDIA P100 GPU installed in this system is\nNVRM:  supported through the NVIDIA 580.xx Legacy drivers."
)
NO_SPACE = f"pci {B}: BAR 1: failed to assign [mem size 0x2000000000 64bit pref]"
UNSIGNED = "Loading of module with unavailable key is rejected"
BARE, GUEST, WSL = Machine(), Machine(guest=True), Machine(wsl=True)
MACHINES = [
    BARE, GUEST, WSL, Machine(guest=True, vgpu=True), Machine(guest=True, confidential=True), Machine(container=True),
    Machine(container=True, own_image=True), Machine(rack_scale=True), Machine(unified_memory=True),
]  # fmt: skip


def init_failed(code="0x25:0x40:1457"):
    return f"NVRM: GPU {B}: RmInitAdapter failed! ({code})"


def logged(*lines):
    """What is remembered of those lines, as fields of Facts. A number among them is a wait, in seconds."""
    parser, faults, at = KernelLines(), FaultTracker(Policy(), Saved(1, "", 0)), 100.0
    for line in lines:
        at += 0.01 if isinstance(line, str) else line
        if isinstance(line, str) and (record := parser.parse(line, at)):
            faults.kernel_record(record, False, Moment(at, at))
    notes = decode(encode(Saved(1, "", 0, notes=tuple(faults.notes.values())))).notes  # as after a restart
    return {"notes": notes, "last_kernel_event": faults.last_kernel_event, "driver_loaded_at": faults.driver_loaded_at}


def working(address=A, name="NVIDIA H100", mode="default", mig=None, pending=None, faults=(), **readings):
    poll = Poll(NOW, Usage(mode, None, (), 0), mig, mig if pending is None else pending, telemetry=readings)
    identity = Identity(address, [A, B].index(address), f"GPU-{address}", name)
    return Gpu(identity, poll, pci=PciDevice(address, "nvidia"), faults=faults)


def unlisted(driver="nvidia"):
    return Gpu(Identity(B), trouble=Trouble("unlisted"), pci=PciDevice(B, driver))


def failing(gpu, code, phase="init", library="/usr/lib/libcuda.so.1"):
    failure = ProbeFailure(phase, "CUDA_ERROR", code, "cuInit", library)
    return replace(gpu, probes={"": ProbeRecord(failure, 2, NOW - 9, NOW - 1, phase != "init")})


def xid(code):
    return (Fault("xid", code, NOW, NOW),)


def verdict(*gpus, policy=None, **facts):
    listed = Driver(count=sum(bool(gpu.poll) for gpu in gpus))
    return judge(Facts(gpus, **{"driver": listed, "pci_count": len(gpus)} | facts), policy or Policy(), NOW)


def without_driver(*lines, driver="", **facts):
    gpu = Gpu(Identity(B), pci=PciDevice(B, driver))
    (found,) = verdict(gpu, driver=Driver(Trouble("error", "nvmlInit", 9)), **logged(*lines), **facts).conditions
    assert found.reason == "driver_not_loaded"
    return found


def words(found):
    return f"{found.message} {found.fix}"


def commands(conditions):
    return [step.command for found in conditions for step in found.steps if step.command]


# The driver that has the card, the kernel's lines, and what must be said.
OF_A_GPU = {
    "needs_open_module": (
        "nvidia",
        [LOADED, CARD + "requires use of the NVIDIA open kernel modules.", init_failed()],
        "nvidia-open",
    ),
    "needs_closed_module": ("", [CARD + "is not supported by open\nNVRM: nvidia.ko because it", LOADED], "proprietary"),
    "unsupported": (
        "",
        [CARD + "is not supported by the\nNVRM: NVIDIA 535.1 driver release.", LOADED],
        "newer release",
    ),
    "excluded": ("nvidia", [LOADED, f"NVRM: GPU {B}: open() not permitted for excluded GPU-1"], "NVreg_ExcludedGpus"),
    "power_cable": ("nvidia", [LOADED, NO_CABLE, init_failed()], "power cable"),
    "bar_invalid": ("", [BAD_BAR, LOADED], "Above 4G"),
    "fallen_off_bus": ("", [CARD + "has\nNVRM: fallen off the bus and is not responding", LOADED], "fallen off"),
    "memory_not_movable": (
        "nvidia",
        [LOADED, f"NVRM: Failing GPU memory onlining as the onlining zone is not movable.\nNVRM: The NVIDIA GPU {B}"],
        "online_movable",
    ),
    "being_unbound": ("nvidia", [LOADED, f"NVRM: Attempting to remove device {B} with non-zero usage count!"], "fuser"),
    "no_interrupt": ("nvidia", [LOADED, f"NVRM: GPU {B}: request_irq() failed (-22)"], "pci=nomsi"),
    "firmware_missing": (
        "nvidia",
        [LOADED, f"nvidia {B}: Direct firmware load for nvidia/580.65.06/gsp_ga10x.bin failed with error -2"],
        "/lib/firmware",
    ),
    "firmware_mismatch": (
        "nvidia",
        [
            LOADED,
            "NVRM: f: GSP firmware image version mismatch: got version 570.86.15, expected",
            init_failed("0x62:0x1f:1"),
        ],
        "570.86.15,",
    ),
    "confidential_mode_on": (
        "nvidia",
        [LOADED, "NVRM: confComputeConstructEngine_IMPL: CPU does not support confidential compute.", init_failed()],
        "mode to off",
    ),
    "confidential_mode_off": (
        "nvidia",
        [LOADED, "NVRM: GPU0 f: GPU confidential compute capability is not enabled.", init_failed()],
        "mode to on",
    ),
    "confidential_unsupported": (
        "nvidia",
        [LOADED, "NVRM: f: GPU does not support confidential compute.", init_failed()],
        "no such mode",
    ),
    "not_reset": (
        "nvidia",
        [LOADED, "NVRM: _kgspBootGspRm: unexpected WPR2 already up, cannot proceed", init_failed("0x62:0x40:1")],
        "earlier use",
    ),
    "legacy": ("", [LEGACY, f"NVRM: ignoring the legacy GPU {B}", LOADED], "580.xx branch"),
    "no_irq_assigned": ("", ["NVRM: Can't find an IRQ for your NVIDIA card!", LOADED], "Assign IRQ"),
    "registers_taken": ("", ["NVRM: request_mem_region failed for 16M @ 0xf6000000. This can", LOADED], "/proc/iomem"),
    "bar_resize_failed": ("", ["NVRM: FATAL: Failed to re-allocate BAR1.", LOADED], "ResizableBar=0"),
    "bar_unassigned": ("nvidia", [NO_SPACE, 900, LOADED, 60, init_failed()], "pci=realloc"),
    "legacy_ignored": ("", [f"NVRM: ignoring the legacy GPU {B}", LOADED], "no longer supports this GPU model"),
    "not_enabled": ("", ["NVRM: pci_enable_device failed, aborting", LOADED], "didn't answer"),
    "open_module_opt_in": (
        "nvidia",
        [LOADED, "NVRM: Open nvidia.ko is only ready for use on Data Center GPUs.", 600, init_failed("0x62:0x0:1849")],
        "OpenRmEnableUnsupportedGpus=1",
    ),
    "vbios_unreadable": (
        "nvidia",
        [LOADED, f"NVRM: GPU {B}: Failed to copy vbios to system memory.", init_failed("0x30:0xffff:794")],
        "video BIOS",
    ),
    "out_of_memory": ("nvidia", [LOADED, init_failed("0x62:0x51:1860")], "free -h"),
    "firmware_failed": ("nvidia", [LOADED, init_failed("0x62:0x65:1792")], "firmware didn't start"),
}
NEEDS_A_POWER_CYCLE = {"fallen_off_bus", "not_reset", "not_enabled", "firmware_failed"}
OF_THE_DRIVER = {
    "other_driver": ("NVRM: The NVIDIA probe routine was not called for 1 device(s).", "lspci -k"),
    "wrong_kernel": ("nvidia: version magic '6.8.0-40 SMP' should be '6.8.0-45 SMP'", "another kernel"),
    "blacklisted": ("Module nvidia is blacklisted", "module_blacklist"),
    "branch_tracking": ("traps: Missing ENDBR: _nv011430rm+0x0/0x10 [nvidia]", "ibt=off"),
    "bad_option": ("nvidia: `yes' invalid for parameter `NVreg_EnableMSI'", "/etc/modprobe.d"),
    "stale_headers": (
        "module: x86/modules: Skipping invalid relocation target, existing value is nonzero for type 1",
        "headers",
    ),
    "unsigned": ("Lockdown: modprobe: unsigned module loading is restricted; see man kernel_lockdown.7", "Secure Boot"),
}
OF_CUDA = {
    "uvm_blacklisted": ("Module nvidia_uvm is blacklisted", 999, "module_blacklist"),
    "uvm_misfit": ("nvidia_uvm: disagrees about version of symbol nvUvmInterfaceDupMemory", 999, "dkms status"),
    "fabric_manager_mismatch": (
        "nvidia-nvswitch: Version mismatch, kernel version 535.104.05 user version 535.86.10",
        802,
        "535.86.10,",
    ),
}


def test_each_cause_has_a_test():
    assert {*OF_A_GPU, *OF_THE_DRIVER, *OF_CUDA} == set(KERNEL_CAUSES)


@pytest.mark.parametrize("name", OF_A_GPU)
def test_why_a_gpu_never_came_up(name):
    driver, lines, expected = OF_A_GPU[name]
    (found,) = verdict(unlisted(driver), **logged(*lines)).gpus[0].conditions
    is_dead = name in NEEDS_A_POWER_CYCLE
    assert (found.reason, found.action) == ("gpu_lost", "reboot" if is_dead else "configure")
    assert expected in words(found)
    assert ("replace the card" in found.fix) == is_dead


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"nvidia {B}: can't enable device: BAR 1 [mem 0x0-0x7ffffffff 64bit pref] not claimed", "Above 4G"),
        (f"nvidia {B}: BAR 0 [mem size 0x01000000]: not assigned; can't enable device", "Above 4G"),
        ("NVRM: This is a 64-bit BAR mapped above 4GB by the system\nNVRM: BIOS or the Linux kernel, but", "Above 4G"),
        (init_failed("0x11:0x45:2525"), "no interrupt"),
    ],
)
def test_what_needs_configuring_outranks_the_failure_that_follows(line, expected):
    lines = logged(line, "NVRM: pci_enable_device failed, aborting", LOADED)
    (found,) = verdict(working(), unlisted(""), **lines).gpus[1].conditions
    assert (found.action, expected in words(found)) == ("configure", True)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        *OF_THE_DRIVER.values(),
        (UNSIGNED, "Secure Boot"),
        (LEGACY, "580.xx"),
        (BAD_BAR, "BAR"),
        ("traps: Missing ENDBR: _portMemAllocatorAllocNonPagedWrapper+0x0/0x10 [nvidia]", "ibt=off"),
    ],
)
def test_why_the_module_never_loaded(line, expected):
    found = without_driver(line)
    assert expected in words(found)
    assert found.action == "configure"
    assert "sudo modprobe nvidia" not in found.fix


@pytest.mark.parametrize(("line", "code", "expected"), OF_CUDA.values())
def test_the_kernel_log_knows_why_cuda_cannot_start(line, code, expected):
    (found,) = verdict(failing(working(), code), **logged(LOADED, line)).conditions
    assert expected in words(found)
    assert found.action == "configure"


def test_who_holds_the_card():
    assert "blacklist nouveau" in without_driver(OF_THE_DRIVER["other_driver"][0], driver="nouveau").fix
    assert "Secure Boot" in without_driver(UNSIGNED, driver="nouveau").message
    (found,) = verdict(working(), unlisted("nova_core")).gpus[1].conditions
    assert (found.action, "blacklist nova_core" in found.fix) == ("configure", True)
    (found,) = verdict(driver=Driver(Trouble("error", "nvmlInit", 9)), passed_through=2).conditions
    assert "vfio-pci" in found.message
    assert "NVreg_ExcludedGpus" in verdict(unlisted(), excluded_gpus=1).gpus[0].conditions[0].message


@pytest.mark.parametrize(
    "lines",
    [
        [LOADED, NO_CABLE.replace(B, A)],
        [LOADED, NO_CABLE, 30, LOADED],
        [BAD_BAR, LOADED, 30, LOADED],
        [LEGACY, LOADED],
        [NO_SPACE, NO_SPACE.replace("failed to assign", "assigned"), LOADED],
        [f"pci {B}: BAR 1 [mem size 0x10 64bit]: failed to assign", f"pci {B}: BAR 1 [mem 0x10-0x1f]: assigned"],
        [f"pci {B}: BAR 6: failed to assign [mem size 0x80000 pref]", LOADED],
        [LOADED, "NVRM: RmFetchGspRmImages: No firmware image found", 600],
        [LOADED, UNSIGNED],
    ],
)
def test_a_line_about_another_card_or_time_is_not_the_cause(lines):
    (found,) = verdict(working(), unlisted(), **logged(*lines, init_failed())).gpus[1].conditions
    assert found.action == "reboot"
    assert "RmInitAdapter failed (0x25:0x40:1457), but does not say why" in found.message


def test_a_gpu_that_has_worked_since_is_not_excused():
    gpu = replace(working(B), trouble=Trouble("unlisted"))
    assert verdict(gpu, **logged(LOADED, NO_CABLE)).gpus[0].conditions[0].action == "reboot"


def test_a_container_that_lost_its_devices_is_not_blamed_on_a_declined_card():
    gpus = Gpu(Identity(A), pci=PciDevice(A, "nvidia")), Gpu(Identity(B), pci=PciDevice(B))
    lines = logged(LEGACY, f"NVRM: ignoring the legacy GPU {B}", LOADED)
    result = verdict(*gpus, driver=Driver(Trouble("error", "nvmlInit", 999)), **lines)
    assert [gpu.state for gpu in result.gpus] == ["unknown", "unknown"]


def test_a_gpus_own_cause_replaces_the_nodes_error():
    gpu = Gpu(Identity(B), pci=PciDevice(B, "nvidia"))
    result = verdict(gpu, driver=Driver(Trouble("error", "nvmlInit", 999)), **logged(LOADED, NO_CABLE))
    assert (result.conditions, result.gpus[0].conditions[0].action, result.driver_up) == ((), "configure", False)


@pytest.mark.parametrize("name", ["nvidia", "nvidia_uvm", "NVRM: ", "Lockdown: ", "Module nvidia i", "Missing ENDBR: "])
def test_a_processs_name_is_never_a_cause(name):
    files = [line for _, lines, _ in OF_A_GPU.values() for line in lines if isinstance(line, str)]
    for file in (*files, *(line for line, _ in OF_THE_DRIVER.values())):
        assert not logged(f"{name}[42]: segfault at 0 ip 0 sp 0 error 6 in {file}[55d0+1000]")["notes"]
    assert not logged(f"Lockdown: {name}: debugfs access is restricted", f"{name}: page allocation failure")["notes"]
    assert logged(OF_THE_DRIVER["unsigned"][0].replace("modprobe", B))["notes"][0].address == ""


@pytest.mark.parametrize(("code", "is_a_containers"), [(8, False), (11, False), (14, False), (999, True)])
def test_an_error_of_the_hardware_is_not_blamed_on_a_container(code, is_a_containers):
    (found,) = verdict(driver=Driver(Trouble("error", "nvmlInit", code))).conditions
    assert ("container" in words(found)) == is_a_containers


# CUDA's errors


@pytest.mark.parametrize(("number", "explains"), [(119, True), (175, True), (179, True), (48, False)])
def test_dead_firmware_on_one_gpu_explains_cuinit_on_all(number, explains):
    gpus = failing(working(), 999), failing(working(B, faults=xid(number)), 999)
    found = verdict(*gpus, pci_count=2).conditions
    assert ("nvidia_uvm" in " ".join(map(words, found))) != explains


@pytest.mark.parametrize(
    ("code", "facts", "action", "wanted", "unwanted"),
    [
        (999, {}, "investigate", "modprobe -r nvidia_uvm", "hmm"),
        (999, {"machine": WSL}, "investigate", "wsl.exe --shutdown", "nvidia_uvm"),
        (999, {"machine": Machine(container=True)}, "investigate", "restart the container", "hmm"),
        (3, {}, "investigate", "uvm_disable_hmm=1", "rmmod"),
        (2, {}, "investigate", "ulimit -v", "nvidia_uvm"),
        (2, {"machine": Machine(unified_memory=True)}, "configure", "drop_caches", "nvidia-smi"),
        (100, {}, "investigate", "ls -l /dev/nvidia", "wsl"),
        (100, {"machine": WSL}, "configure", "/usr/lib/wsl/lib", "/dev/nvidia"),
        (101, {}, "investigate", "not known", "nvidia_uvm"),
        (12345, {}, "investigate", "dmesg", "nvidia_uvm"),
        (304, {}, "configure", "memfd_create", "nvidia_uvm"),
        (803, {}, "configure", "/usr/lib/libcuda.so.1", "nvidia_uvm"),
        (804, {}, "configure", "compat folder", "nvidia_uvm"),
        (807, {}, "configure", "CUDA_MPS_PIPE_DIRECTORY", "nvidia_uvm"),
        (802, {"has_nvswitch": True}, "configure", "restart nvidia-fabricmanager", "hypervisor"),
        (802, {"has_nvswitch": True, "machine": GUEST}, "configure", "restart nvidia-fabricmanager", "hypervisor"),
        (802, {"machine": GUEST}, "configure", "hypervisor", "systemctl"),
        (802, {}, "investigate", "no NVSwitch", "systemctl"),
        (802, {"pci_count": None}, "configure", "lspci -d 10de::0680", "no NVSwitch"),
        (802, {"machine": Machine(guest=True, confidential=True)}, "configure", "conf-compute -srs 1", "systemctl"),
        (802, {"machine": Machine(rack_scale=True)}, "investigate", "switch trays", "systemctl"),
    ],
)
def test_each_cuinit_error_has_its_own_advice_or_none(code, facts, action, wanted, unwanted):
    (found,) = verdict(failing(working(), code), failing(working(B), code), **facts).conditions
    assert found.action == action
    assert wanted in words(found)
    assert unwanted not in words(found)


@pytest.mark.parametrize(
    ("code", "phase", "kind", "action", "wanted", "resets"),
    [
        (801, "context", BARE, "investigate", "not known", False),
        (999, "init", BARE, "investigate", "not known", False),
        (801, "context", Machine(guest=True, vgpu=True), "configure", "profile", False),
        (102, "context", GUEST, "configure", "licence", False),
        (2, "context", Machine(unified_memory=True), "configure", "drop_caches", False),
        (214, "context", BARE, "reset", "uncorrectable", True),
        (719, "kernel", BARE, "investigate", "kernel failed", True),
    ],
)
def test_one_gpus_error(code, phase, kind, action, wanted, resets):
    other = replace(working(B), probes={"": ProbeRecord(checked_at=NOW, visible=True)})
    (found,) = verdict(failing(working(), code, phase), other, machine=kind).gpus[0].conditions
    assert (found.reason, found.action, f"{A} -r" in found.fix) == ("probe_failed", action, resets)
    assert wanted in words(found)


@pytest.mark.parametrize(("age", "action"), [(0, "reset"), (60, "reset"), (3600, "investigate")])
def test_a_reset_request_without_an_address_is_tied_to_the_gpu_that_refuses_contexts(age, action):
    lines = logged(NOW - 100 - age, "NVRM: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] (0x62)")
    assert verdict(failing(working(), 46, "context"), **lines).gpus[0].conditions[0].action == action


def test_a_blackwell_board_runs_fabric_manager_with_no_nvswitch_on_its_bus():
    (found,) = verdict(failing(working(name="NVIDIA B200"), 802)).conditions
    assert "restart nvidia-fabricmanager" in found.fix


def test_fabric_manager_is_not_restarted_under_other_gpus_jobs():
    result = verdict(working(gpu_fabric_ready=1), working(B, gpu_fabric_ready=0), has_nvswitch=True)
    assert "systemctl" not in result.gpus[1].conditions[0].fix


def test_one_card_that_cannot_start_explains_cuinit_for_the_rest():
    lines = logged(LOADED, NO_CABLE, init_failed())
    result = verdict(failing(working(), 101), unlisted(), **lines)
    assert [gpu.state for gpu in result.gpus] == ["unavailable"] * 2
    three = (failing(working(), 101), failing(replace(working(), identity=Identity("c", 2, "GPU-c")), 101), unlisted())
    (found,) = verdict(*three, **lines).conditions
    assert (found.action, B in found.message, "power cable" in found.fix) == ("configure", True, True)
    assert "not known" in verdict(*three).conditions[0].message  # it may only be another container's
    in_a_job = Facts((working(),), **lines)
    assert "power cable" in cuda_rules.init_failed(ProbeFailure("init", "E", 101), in_a_job, Policy(), "here").fix


# Fixes


@pytest.mark.parametrize(
    ("gpu", "order", "every_fix_has"),
    [
        (working(faults=xid(64), gpu_row_remap_failed=1), ["replace", "reset"], "send it back"),
        (
            working(faults=xid(95), gpu_recovery_action=2, gpu_row_remap_pending=1),
            ["reboot", "reset", "reset"],
            "sudo reboot",
        ),
        (working(faults=xid(95), gpu_recovery_action=6), ["reset", "reset"], f"-i {A} -r bus && sudo"),
        (working(faults=(Fault("xid", 182, NOW, NOW, fatal=True),)), ["reset"], f"-i {A} -r bus && sudo"),
        (working(faults=xid(95) + xid(79)), ["reboot", "reset"], "power-cycle"),
    ],
)
def test_the_strongest_remedy_comes_first_and_overrules_the_rest(gpu, order, every_fix_has):
    conditions = verdict(gpu).gpus[0].conditions
    assert [found.action for found in conditions] == order
    assert all(every_fix_has in found.fix and not re.search(r" -r(?! bus)", found.fix) for found in conditions)


def test_the_node_and_its_gpus_agree():
    switch = (Fault("sxid", 20034, NOW, NOW),)
    assert commands(verdict(working(faults=xid(95)), faults=switch).gpus[0].conditions) == ["sudo reboot"]
    assert "power-cycle" in verdict(working(faults=xid(79)), faults=switch).conditions[0].fix


def test_a_reason_that_the_site_lives_with_overrules_nothing():
    policy = Policy(condition_effect={"row_remap_failed": "notice"})
    assert " -r " in verdict(working(faults=xid(95), gpu_row_remap_failed=1), policy=policy).gpus[0].conditions[0].fix


MODES = list(itertools.product(["default", "exclusive_process", "prohibited"], [False, True], [False, True]))


@pytest.mark.parametrize(("mode", "mig"), [("default", "enabled"), ("exclusive_process", "disabled")])
def test_no_fix_leads_away_from_the_expected_modes(mode, mig):
    policy = Policy(expect_compute_mode=mode, expect_mig=mig)
    for now in MODES:
        pasted = " ".join(commands(verdict(working(A, "A100", *now), policy=policy).gpus[0].conditions))
        assert set(re.findall(r" -c (\w+)", pasted)) == (set() if now[0] == mode else {mode.upper()})
        is_on_its_way = now[2] == (mig == "enabled")
        assert set(re.findall(r"-mig (\d)", pasted)) == (set() if is_on_its_way else {str(int(mig == "enabled"))})
        assert mig == "enabled" or "-cgi" not in pasted


@pytest.mark.parametrize(
    ("kind", "gpu", "wanted", "unwanted"),
    [
        (GUEST, working(mig=False, pending=True), "sudo reboot", " -r"),
        (GUEST, working(faults=xid(95)), "reboot this virtual machine", "Windows"),
        (GUEST, working(faults=xid(79)), "stop and start", "reseat"),
        (GUEST, working(**{"gpu_clock_event_active:power_brake": 1}), "provider", "ipmitool"),
        (Machine(guest=True, vgpu=True), working(faults=xid(95)), "sudo reboot", " -r"),
        (WSL, working(faults=xid(95)), "Restart Windows", "sudo"),
    ],
)
def test_a_fix_fits_the_machine(kind, gpu, wanted, unwanted):
    (found,) = verdict(gpu, machine=kind).gpus[0].conditions
    assert wanted in found.fix
    assert unwanted not in found.fix


def test_in_its_own_container_a_reset_is_split_between_it_and_the_host():
    result = verdict(working(faults=xid(95)), machine=Machine(container=True, own_image=True))
    assert commands(result.gpus[0].conditions) == [
        "gpu-health-exporter pause --for 10m",
        f"sudo nvidia-smi -i {A} -r",
        f"gpu-health-exporter resume && gpu-health-exporter clear --gpus {A}",
    ]


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ("/a/ours", f"sudo /a/ours pause -- nvidia-smi -i {A} -r && sudo /a/ours clear --gpus {A}"),
        ("", f"sudo nvidia-smi -i {A} -r"),
    ],
)
def test_a_reset_names_the_exporter_as_root_finds_it(ours, expected):
    assert commands(verdict(working(faults=xid(95)), machine=Machine(own_command=ours)).gpus[0].conditions) == [
        expected
    ]


@pytest.fixture(scope="module")
def every_command():
    codes = {code for row in cuda_causes.CUDA_CAUSES for code in row.codes}
    sick = {"gpu_row_remap_pending": 1, "gpu_persistence_enabled": 0, "gpu_vgpu_licensed": 0, "gpu_fabric_limited": 1}
    gpus = [
        *(failing(working(), code, phase) for code in codes for phase in ("init", "context")),
        *(working(A, "A100", *modes) for modes in MODES),
        working(**sick, **{"gpu_clock_event_active:hw_thermal": 1}),
        working(gpu_recovery_action=6),
    ]
    found = {step.command for row in KERNEL_CAUSES.values() for step in row.steps}
    for gpu, kind in itertools.product(gpus, MACHINES):
        result = verdict(
            gpu, replace(gpu, identity=Identity("c", 2, "GPU-c")), unlisted(), machine=kind, **logged(NO_CABLE)
        )
        alone = verdict(gpu, replace(gpu, identity=Identity(B, 1, "GPU-b")), machine=kind, has_nvswitch=True)
        found.update(commands([*result.conditions, *result.gpus[0].conditions, *alone.conditions]))
    return found - {""}


def runbook_blocks():
    pages = sorted((ROOT / "docs/runbooks").glob("*.md"))
    return [block for page in pages for block in re.findall(r"(?s)```sh\n(.*?)```", page.read_text())]


def test_commands_run_as_pasted_and_stop_at_a_failure(every_command):
    assert [command for command in every_command if re.search(r"[;<]|\{\w+\}|\|\|", command)] == []
    subprocess.run(["sh", "-n"], input="\n".join(every_command), text=True, check=True)
    # A runbook must not forget a fault when the reset has failed.
    assert [block for block in runbook_blocks() if re.search(r"nvidia-smi -r[^&]*\n.* clear", block)] == []


def test_nvidia_smi_knows_every_option_in_a_fix_or_a_runbook(every_command):
    program = need("nvidia-smi-535")
    used = {}
    for arguments in re.findall(r"nvidia-smi ([^|&#\n]*)", "\n".join([*every_command, *runbook_blocks()])):
        parts = shlex.split(arguments)
        subcommand = () if parts[0].startswith("-") else (parts[0],)
        used.setdefault(subcommand, set()).update(part.partition("=")[0] for part in parts if part.startswith("-"))
    assert {(), ("mig",), ("drain",), ("conf-compute",)} <= used.keys()
    for subcommand, options in used.items():
        help = subprocess.run([program, *subcommand, "-h"], capture_output=True, text=True, check=False).stdout
        if "NVIDIA-SMI" in help or "Mismatch" in help:  # this help needs a driver, so search the program itself
            help = Path(program).read_bytes().decode("latin-1")
        assert [option for option in options if not re.search(rf"{option}(?![\w-])", help)] == [], subcommand


# The machine


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("cpuinfo", "flags\t\t: fpu sev_snp", BARE),
        ("cpuinfo", "model: 1\nflags\t\t: fpu hypervisor", GUEST),
        ("class/dmi/id/sys_vendor", "QEMU", GUEST),
        ("sys/kernel/osrelease", "5.15.167.4-microsoft-standard-WSL2", WSL),
        ("dev/dxg", "", WSL),
        ("dev/sev-guest", "", Machine(guest=True, confidential=True)),
        (".dockerenv", "", Machine(container=True)),
    ],
)
def test_what_the_system_says_of_the_machine(tmp_path, monkeypatch, file, text, expected):
    monkeypatch.setattr("os.environ", {})
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(text)
    assert read_machine(tmp_path, tmp_path, tmp_path) == expected


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        (working(virtualization_mode=3), BARE),  # a vGPU host
        (working(virtualization_mode=1, confidential_mode=1), Machine(guest=True, confidential=True)),
        (working(virtualization_mode=2), Machine(guest=True, vgpu=True)),
        (working(name="NVIDIA GB200"), Machine(rack_scale=True, unified_memory=True)),
        (working(name="NVIDIA GB10"), Machine(unified_memory=True)),
    ],
)
def test_what_the_gpus_say_of_the_machine(gpu, expected):
    assert memory.with_gpus(BARE, [gpu]) == expected
