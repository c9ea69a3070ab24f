"""The history, `history` and `bundle`, through the real program."""

import json
import resource
import shutil
import signal
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from gpu_health.children.launcher import Launcher
from gpu_health.commands import history as history_command
from gpu_health.history import database
from rig import JOB, becomes, run

DATA = Path(__file__).parents[1] / "data"
JOB_77 = "0::/system.slice/slurmstepd.scope/job_77/step_0/user/task_0"


def job_dies_of_xid_79(node):
    node.process(JOB, "secret", JOB_77)
    node.run(1, JOB, 9000)
    exporter = node.start()
    becomes(lambda: exporter.labels("gpu_owner_processes", "slurm_job"), {"77"})
    node.set(1, processes=[])
    shutil.rmtree(node.procfs / str(JOB))
    node.xid_event(1, 79)
    node.log(node.xid_line(1, 79).replace("4242, name=python", f"{JOB}, name=secret"))
    becomes(lambda: "name=," in str(served(exporter, "job=77")), True)
    becomes(lambda: exporter.verdict(1), "unavailable gpu_lost")
    return exporter


def served(exporter, parameters=""):
    return json.loads(exporter.get(f"/history.json?{parameters}").body)


def test_was_it_the_hardware(node, monkeypatch, capsys):
    first = job_dies_of_xid_79(node)
    before = first.status()
    assert first.labels("gpu_xid_owner_last_timestamp_seconds", "slurm_job", xid=79, gpu=1) == {"77"}
    assert "slurm_job=77" in first.log.read_text()
    first.after_polls()
    first.stop(signal.SIGKILL)

    second = node.start()
    after = second.status()
    assert [(xid["xid"], xid["slurm_job"]) for xid in after["recent_xids"]] == [(79, "77")]
    assert (after["history"], after["history_cut_short"]) == (before["history"], False)
    assert "secret" not in str(served(second)) + (node.state / "state.json").read_text()
    assert (second.get("/history.json?job=").status, second.get("/history.json", method="POST").status) == (400, 405)

    # As for a user without root, who names no URL.
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(database, "reading", refuse)
    assert json.loads((node.state / "state.json").read_text())["url"] == f"{second.url}/"
    assert history_command.run(["--job=77", *node.paths()], Launcher()) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("The hardware failed while job 77 was using it: Xid 79")
    second.stop()

    node.reboot()
    document = json.loads(node.command("history", "--job=77", "--format=json").stdout)
    assert [(event["kind"], event["count"]) for event in document["events"]] == [("xid", 1), ("fault", 1)]
    assert "name=secret" in document["events"][0]["line"]
    assert (document["unwatched"][-1]["reason"], document["unwatched"][-1]["until"]) == ("stopped", None)


@pytest.mark.slow
def test_bundle_with_a_hung_driver_and_a_card_that_is_gone(node, tmp_path):
    job_dies_of_xid_79(node).stop()
    node.reboot()
    node.set(1, on_bus=False, listed=False)
    checked = node.command("check", "--probe.interval=0")
    assert (checked.returncode, checked.stdout.splitlines()[0]) == (1, "gpu_missing")

    node.fail(None, nvml="hang")
    output = tmp_path / "ticket.tar.gz"
    assert node.command("bundle", "--gpus=1", f"--output={output}", "--timeout=4s").returncode == 0
    with tarfile.open(output) as bundle:
        texts = [bundle.extractfile(member).read().decode() for member in bundle]
    facts = (
        node.gpus[1]["serial"],
        "692-2G520-0200-000",
        "96.00.74.00.01",
        "580.65.06",
        "): 79, pid=",
        "ecc_errors",
        "did not answer in time",
    )
    assert [fact for fact in facts if fact not in texts[0]] == []
    assert "secret" not in "".join(texts)


@pytest.mark.slow
def test_bundle_names_the_machine_or_says_why_it_cannot(node, tmp_path):
    def summary():
        return node.command("bundle", f"--output={tmp_path / 'ticket.tar.gz'}").stdout

    without_firmware_data = summary()
    assert "class/dmi/id, as on some virtual machines" in without_firmware_data
    assert "Machine:" not in without_firmware_data
    assert "gpu_memory_unrepairable" in without_firmware_data
    (dmi := node.folder / "sys/class/dmi/id").mkdir(parents=True)
    (dmi / "product_name").write_text("DGX H100\n")
    assert "Machine:          DGX H100" in summary()


def test_version_1_gives_back_the_cards_that_the_state_file_has_lost(node):
    node.state.mkdir()
    with closing(sqlite3.connect(node.state / "history.db")) as db:
        db.executescript((DATA / "history-1.sql").read_text())
    node.set(1, on_bus=False, listed=False)
    exporter = node.start()
    becomes(exporter.node_reasons, {"gpu_missing"})
    assert "unavailable: gpu_lost" in [event["summary"] for event in exporter.status()["history"]]
    assert node.command("clear", f"--gpus={node.gpus[1]['uuid']}").returncode == 0
    assert exporter.node_reasons() == set()
    assert served(exporter, "job=77")["finding"] == "hardware"


def test_damaged_history_is_set_aside_and_a_first_releases_counts_are_carried(node):
    node.state.mkdir()
    (node.state / "history.db").write_bytes(b"junk" * 500)
    shutil.copy(DATA / "state-1.json", node.state / "state.json")
    exporter = node.start()
    becomes(lambda: "history.damaged" in exporter.status()["sources"].get("state", {}).get("detail", ""), True)
    assert (node.state / "history.damaged").read_bytes() == b"junk" * 500
    carried = [(event["xid"], event["uuid"]) for event in served(exporter)["events"] if event["kind"] != "state"]
    assert carried == [(13, node.gpus[0]["uuid"]), (95, node.gpus[1]["uuid"])]
    assert served(exporter, "job=77")["unknown_reason"] == "damaged"


def test_history_that_is_damaged_under_the_daemon_begins_again_with_this_boots_counts(node):
    def counted():
        response = exporter.get("/history.json")
        return response.status == 200 and sum(
            event["count"] for event in json.loads(response.body)["events"] if event["xid"]
        )

    exporter = node.start()
    node.log(*[node.xid_line(0, 13)] * 2)
    becomes(counted, 2)
    exporter.after_polls()
    (node.state / "history.db").write_bytes(b"junk" * 500)
    node.log(node.xid_line(0, 13))
    becomes(counted, 3)
    assert (node.state / "history.damaged").exists()


def test_the_demos(tmp_path):
    assert run("history", "--demo", "--job=4650").stdout.splitlines()[-1].startswith("Job 4650's own code")
    done = run("bundle", "--demo", "--gpus=6", f"--output={tmp_path}/no/such/folder")
    assert (done.returncode, "No such file" in done.stderr) == (1, True)


def test_a_job_is_not_cleared_while_its_fault_waits_for_a_full_disk(node):
    exporter = node.start()
    exporter.after_polls()
    node.process(JOB, "python", JOB_77)
    node.run(1, JOB, 9000)
    becomes(lambda: served(exporter, "job=77")["finding"], "nothing")
    resource.prlimit(exporter.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    node.xid(1, 79)
    becomes(lambda: exporter.verdict(1), "unavailable gpu_lost")
    from_the_file = json.loads(node.command("history", "--job=77", "--format=json").stdout)
    assert [each["unknown_reason"] for each in (from_the_file, served(exporter, "job=77"))] == ["unwritten"] * 2
    resource.prlimit(exporter.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    becomes(lambda: served(exporter, "job=77")["finding"], "hardware")


def test_the_xids_of_earlier_boots_stay_on_the_page_and_in_the_bundles_summary(node, tmp_path):
    job_dies_of_xid_79(node).stop()
    node.reboot()
    exporter = node.start()
    status = exporter.status()
    assert (status["recent_xids"], [(each["xid"], each["slurm_job"]) for each in status["earlier_xids"]]) == (
        [],
        [(79, "77")],
    )
    assert "Xid 79: critical" in exporter.get("/").body.decode()
    for job in range(40):
        node.process(JOB + job, "python", JOB_77.replace("77", str(job)))
        node.log(node.xid_line(1, 31).replace("4242", str(JOB + job)))
    becomes(lambda: sum(event["xid"] == 31 for event in served(exporter)["events"]), 40)
    assert "): 79, pid=" in node.command("bundle", "--gpus=1", f"--output={tmp_path / 'b.tar.gz'}").stdout


def test_one_setting_keeps_jobs_pods_and_pids_off_every_route(node, tmp_path):
    pod, job, pid = "7f3c2a10-5b1e-4c8d-9a42-0e6d1b2c3f45", "8675309", 3999991
    node.process(pid, "secret", JOB_77.replace("77", job))
    node.process(pid + 1, "secret", f"0::/kubepods/burstable/pod{pod}/{'0' * 64}")
    node.set(0, mode="exclusive_process", processes=[(pid, 81_400, None)])
    node.set(1, mig=True, instances=2, processes=[(pid + 1, 6000, 1)])
    (mapping := tmp_path / "jobs").mkdir()
    (mapping / "0").write_text(f"{job}\n")
    flags = ("--owners.names", "--compat.dcgm", f"--owners.job-mapping-dir={mapping}")
    routes = (
        "/",
        "/metrics",
        "/status.json",
        "/history.json",
        f"/history.json?job={job}&since=1h",
        f"/history.json?pod={pod}",
    )

    def shown(exporter):
        for slot in (0, 1):
            node.log(node.xid_line(slot, 13).replace("4242", str(pid + slot)))
        node.log(f"watchdog: BUG: soft lockup - CPU#44 stuck for 23s! [nvidia-smi:{pid}]")
        becomes(lambda: (exporter.value("gpu_xid_errors_total"), exporter.node_reasons()), (2, {"driver_lockup"}))
        text = "".join(exporter.get(route).body.decode() for route in routes)
        return [word for word in (pod, job, f"pid {pid}", f'"pid": {pid + 1}', "secret", str(pid)) if word in text]

    open_to_all = node.start(*flags)
    assert len(shown(open_to_all)) == 6
    open_to_all.stop()
    # The history of the earlier boot still has everything.
    node.reboot()
    hiding = node.start(*flags, "--owners.hide")
    assert shown(hiding) == []
    assert (hiding.value("gpu_processes", gpu=0), hiding.condition("exclusive_held")["effect"]) == (1, "busy")
    assert job in node.command("history").stdout
