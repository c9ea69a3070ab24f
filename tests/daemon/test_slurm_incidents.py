"""What the daemon makes of the Slurm hooks' log of incidents: history entries, metrics and the status."""

import json
import os
import signal
import sqlite3
import time
from contextlib import closing

import pytest

from gpu_health.common.text import iso_time
from gpu_health.model.incidents import IncidentEvent, IncidentLog
from gpu_health.sources.slurm_hooks import INCIDENTS_FILE, REPORT_FILE, file_name
from rig import becomes, run
from slurm_incidents import add_events

EVENTS, RETURNS, OUTAGE = "gpu_slurm_repair_events_total", "gpu_slurm_returns_total", "gpu_slurm_outage_seconds_total"

pytestmark = pytest.mark.slow


def history(exporter, parameters=""):
    return json.loads(exporter.get(f"/history.json?{parameters}").body)


def repairs(exporter, parameters=""):
    return [event["reason"] for event in history(exporter, parameters)["events"] if event["kind"] == "repair"]


def counters(exporter, name):
    return {next(iter(each.labels.values())): each.value for each in exporter.samples() if each.name == name}


def boot_id(node):
    return (node.procfs / "sys/kernel/random/boot_id").read_text().strip()


def test_a_repair_is_recorded_once_and_in_order_through_a_kill_and_its_own_reboot(node):
    node.log(node.xid_line(1, 79))
    exporter = node.start()
    becomes(lambda: exporter.verdict(1), "unavailable gpu_lost")
    gpu, first_boot = exporter.status()["gpus"][1], boot_id(node)
    on_card = (gpu["pci_bus_id"],)
    started = IncidentEvent("reset_started", time.time(), first_boot, on_card)
    failed = IncidentEvent("reset_failed", time.time(), first_boot, on_card, "it did not end within 5m")
    log = add_events(node.state, IncidentLog(), started, failed)
    becomes(lambda: repairs(exporter), ["reset_started", "reset_failed"])
    exporter.stop(signal.SIGKILL)

    # The hooks report the start of the reboot only after the daemon has recorded the new boot.
    asked = IncidentEvent("reboot_started", time.time(), first_boot)
    node.reboot()
    exporter = node.start()
    becomes(lambda: repairs(exporter), ["reset_started", "reset_failed", "reboot"])
    back = IncidentEvent("reboot_done", time.time(), boot_id(node))
    returned = IncidentEvent("returned_after_repair", time.time(), boot_id(node), outage_seconds=1500)
    add_events(node.state, log, asked, back, returned)
    story = ["reset_started", "reset_failed", "reboot_started", "reboot", "reboot_done", "returned_after_repair"]
    becomes(lambda: repairs(exporter), story)

    assert repairs(exporter, "gpus=1") == ["reset_started", "reset_failed", "reboot"]
    events = {event["reason"]: event for event in history(exporter)["events"]}
    assert events["reset_failed"]["uuid"] == gpu["uuid"]
    assert (events["reboot_started"]["time"], events["reboot_started"]["boot_id"]) == (iso_time(asked.at), first_boot)
    text = " ".join(node.command("history").stdout.split())
    assert "The GPU reset failed. It did not end within 5m." in text
    assert "The time from fault to return was 25m." in text
    assert counters(exporter, RETURNS) == {"after_repair": 1, "by_itself": 0, "by_admin": 0}
    assert counters(exporter, OUTAGE) == {"after_repair": 1500, "by_itself": 0, "by_admin": 0}
    assert {name for name, count in counters(exporter, EVENTS).items() if count} == set(story) - {"reboot", story[-1]}


def test_events_that_left_the_history_do_not_come_back(node):
    log = add_events(node.state, IncidentLog(), IncidentEvent("reset_started", time.time()))
    exporter = node.start()
    becomes(lambda: repairs(exporter), ["reset_started"])
    exporter.stop()
    with closing(sqlite3.connect(node.state / "history.db")) as db, db:
        db.execute("DELETE FROM events")

    node.reboot()
    log = add_events(node.state, log, IncidentEvent("reset_done", time.time()))
    exporter = node.start()
    becomes(lambda: repairs(exporter), ["reset_done"])

    (node.state / "history.db").unlink()
    add_events(node.state, log, IncidentEvent("gave_up", time.time()))
    becomes(lambda: repairs(exporter), ["gave_up"])


def test_counters_start_at_zero_once_a_hook_has_run_and_a_damaged_log_hides_them(node):
    exporter = node.start()
    assert [each.name for each in exporter.samples() if each.name.startswith("gpu_slurm_")] == []
    (node.state / file_name("healthcheck")).touch()
    becomes(lambda: list(counters(exporter, EVENTS).values()), [0] * 9)
    assert set(counters(exporter, RETURNS).values()) == set(counters(exporter, OUTAGE).values()) == {0}

    os.mkfifo(node.state / INCIDENTS_FILE)
    becomes(lambda: counters(exporter, EVENTS), {})
    add_events(node.state, IncidentLog(), IncidentEvent("gave_up", time.time()))
    becomes(lambda: counters(exporter, EVENTS).get("gave_up"), 1)


def test_the_stage_is_in_the_metrics_the_status_and_the_page(node):
    node.state.mkdir(exist_ok=True)
    report = {"written_at": time.time(), "drained_since": time.time(), "repair_stage": "resetting"}
    (node.state / REPORT_FILE).write_text(json.dumps(report))
    exporter = node.start()
    assert counters(exporter, "gpu_slurm_repair_stage") == {"resetting": 1}
    assert exporter.status()["slurm"]["repair_stage"] == "resetting"
    line = "The Slurm hooks are resetting a GPU to repair this node."
    assert line in exporter.get("/").body.decode()
    assert line in run("check", "--url", exporter.url).stdout
