"""What the hooks tell the daemon and the user about a job."""

import json

import pytest

from gpu_health.model.job_notices import JobNotice
from gpu_health.state import job_notices
from gpu_health.state.folder import StateFolder
from rig import JOB, becomes, soon
from slurm_site import in_job
from slurm_stand_ins import SCONTROL, Site, drain

SLURMS_GPU_0 = 1


@pytest.fixture
def site(tmp_path, node):
    (folder := tmp_path / "slurm").mkdir()
    site = Site(folder, node)
    site.program("scontrol", SCONTROL.replace("\n*) exit 1", '\n*) echo "$*" >>"$here/told"; exit'))
    site.program("squeue", '#!/bin/sh\necho "77 77_3 $(cat "${0%/*}/comment")"\n')
    (folder / "comment").write_text("(null)")
    (folder / "told").touch()
    return site


def told(site):
    return [line.partition("gpu-health: ")[0] for line in (site.folder / "told").read_text().splitlines()]


def finding(node, job):
    return json.loads(node.command("history", f"--job={job}", "--format=json").stdout)["finding"]


def test_a_fault_goes_to_the_job_that_has_the_gpu_even_across_a_restart(site, node):
    exporter = site.start_daemon()
    site.run("prolog", env={"SLURM_JOB_ID": "76"})
    site.run("epilog", env={"SLURM_JOB_ID": "76"})
    site.run("prolog")
    becomes(lambda: (finding(node, 76), finding(node, 77)), ("nothing", "nothing"))
    exporter.stop()
    node.log(node.xid_line(SLURMS_GPU_0, 79))
    site.start_daemon()
    becomes(lambda: [finding(node, job) for job in (76, 77, 78)], ["nothing", "hardware", "unknown"])


@pytest.mark.parametrize(
    ("comment", "settings", "expected"),
    [
        ("(null)", {}, ["notify 77 ", "update JobId=77_3 Comment="]),
        ("my own", {}, ["notify 77 "]),
        ("(null)", {"tell_users": "no"}, []),
    ],
)
def test_a_stopped_job_is_told_why_and_the_history_has_it(site, node, comment, settings, expected):
    (site.folder / "comment").write_text(comment)
    node.set(SLURMS_GPU_0, mode="exclusive_process")
    node.run(SLURMS_GPU_0, JOB, 9000)
    exporter = site.start_daemon()
    site.run("prolog", status=1, held_wait=0, **settings)
    assert told(site) == expected
    answer = json.loads(exporter.get("/history.json?job=77").body)["answer"]
    assert answer.startswith("The Prolog did not let job 77 start, because of exclusive_held on GPU 1")


def test_a_dry_run_tells_nobody(site, node):
    node.set(SLURMS_GPU_0, mode="prohibited")
    exporter = site.start_daemon()
    site.run("prolog", dry_run="yes")
    assert (told(site), b"Prolog" in exporter.get("/history.json?job=77").body) == ([], False)


def test_a_running_job_is_told_once_that_its_own_gpu_has_failed(site, node):
    exporter = site.start_daemon()
    site.run("prolog")
    site.stands("mixed")
    for slot, expected in ((1 - SLURMS_GPU_0, []), (SLURMS_GPU_0, ["notify 77 ", "update JobId=77_3 Comment="])):
        node.xid(slot, 95)
        soon(lambda: "xid_fault" in exporter.verdict(slot))  # noqa: B023
        for _ in range(2):
            site.run("healthcheck")
        assert told(site) == expected


def test_the_epilog_finds_a_leftover_although_the_port_hides_jobs(site, node):
    exporter = site.start_daemon("--owners.hide")
    site.run("prolog")
    node.process(JOB, "python", in_job(77))
    node.run(SLURMS_GPU_0, JOB, 9000)
    soon(lambda: exporter.value("gpu_processes"))
    assert site.run("epilog") == drain(f"GPU 1: job 77 left pid {JOB}")


def test_notices_are_read_once_and_kept_only_while_they_are_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(job_notices, "MAX_NOTICES", 4)
    folder = StateFolder(tmp_path)
    notices = [JobNotice("prolog", str(job), "boot", job) for job in range(8)]

    def files():
        return len(list(tmp_path.glob("slurm-notice-*")))

    job_notices.send(folder, notices[0], 0)
    assert files() == 0  # No daemon has ever used the folder.
    folder.state_file.touch()
    for notice in [*notices, JobNotice("epilog", "9", "earlier boot", 9)]:
        job_notices.send(folder, notice, notice.at)
    (tmp_path / "slurm-notice-damaged").write_text("{")
    assert folder.claim()
    reader = job_notices.NoticeReader(folder, "boot")
    assert (reader.new_notices(0), reader.new_notices(1)) == (notices[4:], [])
    for now, left in ((2, 6), (100, 1)):
        reader.tidy(lambda notice: notice.job == "7", now)
        assert files() == left
    folder.release()
