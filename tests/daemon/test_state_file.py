"""Counts, faults and the place in the kernel log survive a restart, and a bad state file is survived too."""

import shutil
import signal
from pathlib import Path

import pytest

from gpu_health.monitor import state_format
from rig import becomes

VERSION_1 = Path(__file__).parents[1] / "data/state-1.json"


def test_kill_loses_nothing_and_repeats_nothing(node):
    first = node.start()
    node.log(node.xid_line(0, 13))
    node.xid_event(1, 95)
    becomes(lambda: first.value("gpu_xid_errors_total"), 2)
    first.after_polls()
    first.stop(signal.SIGKILL)
    node.log(node.xid_line(0, 13))
    second = node.start()
    assert (second.value("gpu_xid_errors_total"), second.verdict(1)) == (3, "unavailable xid_fault")
    second.stop()
    node.reboot()
    node.log(node.xid_line(0, 31))
    third = node.start()
    assert (third.value("gpu_xid_errors_total"), third.verdict(1)) == (1, "ready")


@pytest.mark.slow
def test_record_read_after_a_restart_still_finds_its_event(node):
    first = node.start(f"--kmsg.path={node.folder / 'nothing'}")
    node.xid(0, 13)
    becomes(lambda: first.value("gpu_xid_errors_total"), 1)
    first.stop()
    assert node.start().value("gpu_xid_errors_total") == 1


def test_version_1_opens_whole(node):
    node.state.mkdir()
    shutil.copy(VERSION_1, node.state / "state.json")
    (node.procfs / "sys/kernel/random/boot_id").write_text(state_format.decode(VERSION_1.read_bytes()).boot_id)
    node.configure(driver="535.183.01")
    node.read(0, pcie_width=8)
    node.set(1, listed=False)
    node.log(node.xid_line(0, 13))  # the file has counted this record
    exporter = node.start()
    assert exporter.verdicts() == ["degraded pcie_degraded", "unavailable gpu_lost xid_fault"]
    assert exporter.node_reasons() == {"nvswitch_fault"}
    assert exporter.value("gpu_xid_errors_total", xid=13) == exporter.value("gpu_kernel_events_total") == 1
    assert exporter.value("gpu_info", gpu=1, serial=node.gpus[1]["serial"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VERSION_1.read_bytes()[:40] + b"\xff\0", "Invalid JSON"),
        (b'{"version": 99, "boot_id": "", "first_start": 1}', "version is 99"),
        (b" " * 5_000_000, "larger than 4 MiB"),
    ],
    ids=["cut", "newer", "huge"],
)
def test_damaged_file_is_reported_and_set_aside(node, content, cause):
    node.state.mkdir()
    (node.state / "state.json").write_bytes(content)
    node.log(node.xid_line(0, 13))
    exporter = node.start()
    assert (exporter.value("gpu_xid_errors_total"), exporter.value("gpu_exporter_state_errors_total")) == (1, 1)
    becomes(lambda: cause in exporter.status()["sources"].get("state", {}).get("detail", ""), True)
    assert (node.state / "state.damaged").read_bytes() == content


@pytest.mark.slow
def test_folder_that_cannot_be_written_until_later(node):
    node.state.write_text("a file")
    exporter = node.start()
    node.xid(0, 13)
    becomes(
        lambda: (exporter.value("gpu_xid_errors_total"), exporter.value("gpu_exporter_source_up", source="state")),
        (1, 0),
    )
    node.state.unlink()
    becomes(lambda: exporter.value("gpu_exporter_source_up", source="state"), 1)
    assert node.command("clear").returncode == 0


@pytest.mark.slow
def test_second_daemon_leaves_the_folder_to_the_first(node):
    node.start()
    second = node.start()
    becomes(lambda: "another daemon" in second.status()["sources"].get("state", {}).get("detail", ""), True)
