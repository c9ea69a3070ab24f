"""Every Xid counts once, and a fault holds until the GPU has really recovered."""

import time

import pytest

from rig import JOB, becomes, soon

FATAL = "NETIR_LINK_EVT  Fatal   XC0 i0 Link 01 (0x021425c6 0x00000000)"


def counts(exporter):
    found = exporter.series("gpu_xid_errors_total")
    return {(int(each.labels["gpu"]), each.labels["xid"], each.labels["xid_severity"]): each.value for each in found}


def test_either_source_counts_and_both_count_once(node):
    exporter = node.start("--poll.interval=1h")
    node.xid_event(0, 13)
    node.log(node.xid_line(0, 31), node.xid_line(1, 43), node.xid_line(1, 43))
    node.xid_event(1, 43)
    node.log(node.xid_line(0, 79), facility=1)  # written by a user
    node.xid_event(0, 45)  # these two come last, so all before them have been read
    node.log(node.xid_line(1, 999))
    expected = {(0, "13"): 1, (0, "31"): 1, (1, "43"): 2, (0, "45"): 1, (1, "999"): 1}
    becomes(lambda: {key[:2]: count for key, count in counts(exporter).items()}, expected)
    assert exporter.value("gpu_xid_by_severity_total", gpu=1, xid_severity="warning") == 1
    assert exporter.verdicts() == ["ready"] * 2


def test_fatal_record_raises_the_fault_even_if_it_comes_second(node):
    exporter = node.start()
    node.xid_event(0, 149)
    soon(lambda: counts(exporter))
    node.log(node.xid_line(0, 149, FATAL), node.xid_line(1, 149, FATAL))
    becomes(exporter.verdicts, ["unavailable xid_fault"] * 2)
    assert counts(exporter) == {(0, "149", "warning"): 1, (1, "149", "critical"): 1}


def test_history_is_read_with_its_own_time(node):
    node.log(node.xid_line(0, 13), age=30)
    logged = time.time() - 30
    exporter = node.start()
    assert abs(exporter.value("gpu_xid_last_timestamp_seconds") - logged) < 5
    node.xid_event(0, 13)
    becomes(lambda: exporter.value("gpu_xid_errors_total"), 2)


def test_what_kernel_records_mean(make_node):
    node = make_node(6)
    addresses = [gpu["address"] for gpu in node.gpus]
    action = "GPU recovery action changed from 0x0 (None) to 0x{} (so it says)"
    node.log(
        node.xid_line(0, 79),
        node.xid_line(0, 154, action.format(2)),
        f"NVRM: GPU {addresses[1]}: GPU has fallen off the bus.",
        node.xid_line(2, 154, action.format(2)),
        node.xid_line(3, 154, action.format(1)),
        node.xid_line(3, 154, action.format(0)),
        f"NVRM: Rate limiting prints for GPU at PCI:{addresses[4][:-2]}.  The GPU likely needs to be reset.",
        node.xid_line(5, 120),
    )
    exporter = node.start("--xid.severity=120=warning", "--probe.interval=0")
    lost, reset = "unavailable gpu_lost", "unavailable reset_required"
    assert exporter.verdicts() == [lost, lost, reset, "ready", reset, "ready"]
    assert [exporter.labels("gpu_condition", "action", gpu=gpu) for gpu in (2, 4)] == [{"reboot"}, {"reset"}]
    node.reload_driver()
    becomes(exporter.verdicts, ["ready"] * 6)
    assert exporter.value("gpu_xid_errors_total") == 6


def test_gpu_that_left_the_bus_before_the_start(node):
    node.log(node.xid_line(1, 79))
    node.set(1, listed=False, on_bus=False)
    assert node.start().verdicts() == ["ready", "unavailable gpu_lost"]


def test_fault_clears_only_after_real_recovery(node):
    exporter = node.start("--fault.hold=0")
    node.read(1, recovery_action=1)
    becomes(lambda: exporter.verdict(1), "unavailable reset_required")
    node.xid(1, 95)
    becomes(lambda: exporter.verdict(1), "unavailable reset_required xid_fault")
    node.set(1, readings={}, faults={"cuCtxCreate": 46})
    soon(lambda: exporter.value("gpu_probe_failures_total", gpu=1) >= 2)
    assert exporter.verdict(1) == "unavailable xid_fault"
    node.repair(1)
    becomes(lambda: exporter.verdict(1), "ready")


def test_fault_clears_without_a_probe_where_none_may_run(node):
    node.run(0, JOB, 2000)
    node.log(node.xid_line(0, 95), age=30)
    node.log(node.xid_line(1, 95))
    exporter = node.start("--fault.hold=29s", "--probe.interval=1h")
    becomes(exporter.verdicts, ["ready", "unavailable xid_fault"])


@pytest.mark.slow
def test_driver_that_cannot_say_keeps_a_fault_that_came_after_the_first_start(node):
    node.configure(driver="535.183.01")
    node.log(node.xid_line(0, 95))
    first = node.start("--fault.hold=0")
    node.xid(1, 95)
    becomes(first.verdicts, ["ready", "unavailable xid_fault"])
    first.stop()
    second = node.start("--fault.hold=0")
    becomes(lambda: second.value("gpu_probe_success"), 2)
    assert second.verdict(1) == "unavailable xid_fault"
    assert " clear " in second.condition("xid_fault")["fix"]


def test_node_wide_records(node):
    lockup = "watchdog: BUG: soft lockup - CPU#44 stuck for 74s! [nvidia-smi:18810]"
    node.log(lockup, age=30)
    node.log("nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 22013, Non-fatal, Link 44 interrupt")
    exporter = node.start("--fault.hold=29s")
    assert exporter.node_reasons() == set()
    node.log(lockup, "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 24007, Fatal, Link 28 timeout")
    becomes(exporter.node_reasons, {"driver_lockup", "nvswitch_fault"})
    assert exporter.verdicts() == ["degraded"] * 2
    assert [exporter.value("gpu_kernel_events_total", event=each) for each in ("sxid", "soft_lockup")] == [2, 2]


@pytest.mark.slow
def test_interconnect_records_are_counted_once_and_change_no_state(node):
    crash = "python[2536]: segfault at 7f797fe00000 ip 00007f7c7ac69996 sp 00007f7c12fd7c30 error 4 in {}[7f7c+d3d3]"
    node.log(
        crash.format("libnccl.so.2"),
        crash.format("libc.so.6"),
        "nvidia-peermem nv_get_p2p_free_callback:127 ERROR detected invalid context, skipping further processing",
        "mlx5_core 0000:5c:00.0: mlx5_pcie_event:299:(pid 26): Detected insufficient power on the PCIe slot (27W).",
        "mlx5_core 0000:5c:00.0: Port module event[error]: module 0, Cable error, High Temperature",
        "mlx5_core 0000:5c:00.0: Port module event: module 0, Cable unplugged",
    )
    node.start().stop()
    exporter = node.start()
    assert [each.value for each in exporter.series("gpu_interconnect_events_total")] == [1] * 4
    assert (exporter.value("gpu_kernel_events_total"), exporter.value("gpu_exporter_state_errors_total")) == (0, 0)
    assert (exporter.verdicts(), exporter.node_reasons()) == (["ready"] * 2, set())


@pytest.mark.slow
def test_kernel_log_that_is_missing_rotated_or_overrun(node):
    node.kmsg.unlink()
    exporter = node.start()
    assert exporter.value("gpu_exporter_source_up", source="kmsg") == 0
    node.log(node.xid_line(0, 13))
    becomes(lambda: (exporter.value("gpu_exporter_source_up", source="kmsg"), len(counts(exporter))), (1, 1))
    node.kmsg.rename(node.folder / "kmsg.1")
    node.sequence += 5
    node.log(node.xid_line(0, 13))
    becomes(lambda: exporter.value("gpu_xid_errors_total"), 2)
    assert exporter.value("gpu_exporter_kmsg_lost_records_total") == 5


@pytest.mark.slow
def test_storm_and_junk(node):
    exporter = node.start()
    with node.kmsg.open("ab") as log:
        log.write(b"\xff\xfe\0 no header\n,,,;\n SUBSYSTEM=pci\n" + b"A" * 100_000 + b"\n")
    node.log(*[node.xid_line(0, 13)] * 20_000, *(node.xid_line(1, 1000 + n) for n in range(100)), node.xid_line(1, 95))
    becomes(lambda: [exporter.value("gpu_xid_errors_total", gpu=gpu) for gpu in (0, 1)], [20_000, 101])
    assert len(exporter.labels("gpu_xid_errors_total", "xid", gpu=1) - {"95", "other"}) == 32
    assert (counts(exporter)[1, "other", "warning"], counts(exporter)[1, "95", "critical"]) == (68, 1)
    assert len(exporter.log.read_text().splitlines()) < 40
