"""What the daemon shows of the Slurm hooks' report: its metrics, its status document and its notes."""

import json
import os
import time

import pytest

from gpu_health.common.text import parse_time
from gpu_health.model.slurm_report import SlurmReport
from gpu_health.sources.slurm_hooks import REPORT_FILE, as_of, read_report
from rig import becomes, run
from slurm_stand_ins import RESUME, SINFO, Site, drain, ours

DRAINED = "gpu_slurm_drained_since_timestamp_seconds"
WAITING = "gpu_slurm_waiting_since_timestamp_seconds"
OVER_LIMIT = "gpu_slurm_over_drain_limit"
DRY_RUN = "gpu_slurm_dry_run"
# In this cluster, another node has taken the only place under the limit.
SINFO_AT_THE_LIMIT = f"""\
#!/bin/sh
case $* in *NodeList*) echo 'n2|1|idle+drain|gpu:2|{ours("GPU 0: row_remap_pending")}'; printf 'n1|0|' ;; esac
{SINFO}"""


@pytest.fixture
def site(tmp_path, node):
    return Site(tmp_path, node)


def served(exporter):
    """The report's gauges. The counters come from the log of incidents."""
    names = {sample.name for sample in exporter.samples()}
    return {name for name in names if name.startswith("gpu_slurm_") and not name.endswith("_total")}


def check_text(exporter):
    return run("check", "--url", exporter.url).stdout


@pytest.mark.slow
def test_a_drained_node_waits_once_its_jobs_are_over_and_keeps_its_age_across_a_restart(site, node):
    exporter = site.start_daemon()
    assert site.run("healthcheck") == []
    assert (served(exporter), "slurm" in exporter.status()) == (set(), False)

    began = time.time()
    node.set(1, mode="prohibited")
    becomes(lambda: exporter.value("gpu_node_fit"), 0)
    site.stands("mixed")
    assert site.run("healthcheck") == drain("GPU 1: compute_prohibited")
    site.run("healthcheck")
    becomes(lambda: served(exporter), {DRAINED})

    site.stands("idle+drain", ours("GPU 1: compute_prohibited"))
    site.run("healthcheck")
    becomes(lambda: served(exporter), {DRAINED, WAITING})
    times = [exporter.value(DRAINED), exporter.value(WAITING)]
    assert began < times[0] < times[1] < time.time()
    slurm = exporter.status()["slurm"]
    assert [parse_time(slurm["drained_since"]), parse_time(slurm["waiting_since"])] == pytest.approx(times, abs=1.1)
    assert "has waited for an admin for " in check_text(exporter)

    exporter.stop()
    exporter = site.start_daemon()
    assert [exporter.value(DRAINED), exporter.value(WAITING)] == times

    node.set(1, mode="default")
    becomes(lambda: exporter.value("gpu_node_fit"), 1)
    assert site.run("healthcheck") == RESUME
    becomes(lambda: served(exporter), set())


@pytest.mark.slow
def test_a_node_over_the_limit_says_so_until_it_is_drained(site, node):
    site.program("sinfo", SINFO_AT_THE_LIMIT)
    node.set(1, readings={"remap_pending": 1})
    exporter = site.start_daemon()
    becomes(lambda: exporter.value("gpu_node_fit"), 0)
    assert site.run("healthcheck") == []
    becomes(lambda: served(exporter), {OVER_LIMIT})
    assert "drain-limit is reached" in check_text(exporter)

    assert site.run("healthcheck", drain_limit="100%") == drain("GPU 1: row_remap_pending")
    becomes(lambda: served(exporter), {DRAINED})

    site.stands("idle+drain", "card on order")
    site.run("healthcheck")
    becomes(lambda: served(exporter), set())


@pytest.mark.slow
def test_a_dry_run_shows_until_it_is_turned_off(site):
    exporter = site.start_daemon()
    site.run("healthcheck", dry_run="yes")
    becomes(lambda: served(exporter), {DRY_RUN})
    assert "in a dry run" in check_text(exporter)
    site.run("healthcheck")
    becomes(lambda: served(exporter), set())


@pytest.mark.slow
def test_the_daemon_goes_on_serving_when_the_report_becomes_a_pipe(node):
    node.state.mkdir(exist_ok=True)
    (file := node.state / REPORT_FILE).write_text('{"written_at": 2, "drained_since": 1}')
    exporter = node.start()
    assert exporter.value(WAITING) == 2
    file.unlink()
    os.mkfifo(file)
    becomes(lambda: served(exporter), set())
    assert exporter.status()["fit"]


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"[]",
        b'{"drained_since": 1',
        b"\xff\xfe\0",
        b'{"drained_since": NaN}',
        b'{"drained_since": 1e999}',
        b'{"waiting_since": 1e300}',
        b'{"over_limit_at": -1}',
        b'{"written_at": %s}' % (b"9" * 5000),
        b'{"written_at": null}',
        b'{"drained_since": "yesterday"}',
        b'{"is_dry_run": 1}',
        b'{"boot_id": "\\ud800"}',
        b'{"other": %s}' % (b"[" * 30000 + b"]" * 30000),
        b" " * 100_000 + b"{}",
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_a_damaged_report_counts_as_none(tmp_path, text):
    (tmp_path / REPORT_FILE).write_bytes(text)
    assert read_report(tmp_path) is None


def test_a_report_may_have_keys_of_a_later_release(tmp_path):
    (tmp_path / REPORT_FILE).write_text(json.dumps({"version": 1, "written_at": 5, "other": [1]}))
    assert read_report(tmp_path) == SlurmReport(written_at=5)


@pytest.mark.parametrize(
    ("fields", "age", "meaning"),
    [
        ({"drained_since": 1}, 60, {"drained_since": 1}),
        ({"drained_since": 1}, 7200, {"drained_since": 1, "waiting_since": 10_000}),
        ({"drained_since": 1, "waiting_since": 2}, 7200, {"drained_since": 1, "waiting_since": 2}),
        ({"over_limit_at": 1}, 60, {"over_limit_at": 1}),
        ({"over_limit_at": 1}, 7200, None),
        ({"over_limit_at": 1}, -7200, None),
        ({"is_dry_run": True}, 7200, None),
    ],
)
def test_an_old_report_means_only_that_a_drained_node_waits(fields, age, meaning):
    assert as_of(SlurmReport(10_000, **fields), 10_000 + age) == (meaning and SlurmReport(10_000, **meaning))
