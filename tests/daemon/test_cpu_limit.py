"""A limit on CPU slows the probes down, and that is never a GPU's timeout."""

import time

import pytest

from gpu_health.sources.host import CpuLimit
from rig import becomes

V2 = {"cpu.max": "20000 100000\n"}
V1 = {"cpu.cfs_quota_us": "20000\n", "cpu.cfs_period_us": "100000\n"}


def limit(node, cgroup, folder, files):
    """Returns a function that sets how many periods were throttled."""
    (node.procfs / "self").mkdir(exist_ok=True)
    (node.procfs / "self/cgroup").write_text(cgroup + "\n")
    folder = node.sysfs / "fs/cgroup" / folder
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)

    def throttle(periods):
        (folder / "draft").write_text(f"nr_periods 99999\nnr_throttled {periods}\n")
        (folder / "draft").replace(folder / "cpu.stat")

    throttle(7)
    return throttle


@pytest.mark.parametrize(
    ("cgroup", "folder", "files", "seconds"),
    [
        ("0::/", "", V2, 8),
        ("0::/kubepods/pod1/exporter", "kubepods/pod1", V2, 8),
        ("5:cpuset:/\n4:cpu,cpuacct:/kubepods/pod1/exporter\n0::/", "cpu", V1, 8),
        ("0::/ours", "another", V2, 0),
        ("0::/", "", {"cpu.max": "max 100000\n"}, 0),
        ("0::/", "", {"cpu.max": "200000 100000\n"}, 0),  # enough for a probe
        ("4:cpu:/", "cpu", V1 | {"cpu.cfs_quota_us": "-1\n"}, 0),
    ],
)
def test_the_time_lost_is_what_throttled_periods_have_beyond_the_quota(node, cgroup, folder, files, seconds):
    throttle = limit(node, cgroup, folder, files)
    watched = CpuLimit(node.procfs, node.sysfs)
    throttle(107)
    assert watched.seconds_lost() == pytest.approx(seconds)


def test_a_probe_outlasts_its_timeout_while_it_is_throttled_and_no_longer(make_node):
    node = make_node(1)
    throttle = limit(node, "0::/", "", V2)
    node.fail(0, cuLaunchKernel="hang")
    exporter = node.start("--probe.timeout=1500ms", ready=False)

    def has_hung_for(seconds):
        throttle(int(time.monotonic() * 1000))
        if node.journal("hang"):
            seen_at.append(time.monotonic())
        return bool(seen_at) and seen_at[-1] - seen_at[0] > seconds

    seen_at = []
    becomes(lambda: has_hung_for(2), True)
    exporter.wait_for_port()
    assert exporter.value("gpu_probe_error_info") is None
    becomes(lambda: exporter.value("gpu_probe_error_info", phase="kernel", error="timeout"), 1)
