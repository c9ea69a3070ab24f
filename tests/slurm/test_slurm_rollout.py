"""What lets an admin trust the hooks: the drain limit, the dry run, and a way back through Slurm's own states."""

import shutil

import pytest

from rig import JOB, becomes
from slurm_site import in_job
from slurm_stand_ins import RESUME, SCONTROL, SINFO, Site, drain, ours

pytestmark = pytest.mark.slow

WORN, LOST = "GPU 1: row_remap_pending", "GPU 1: gpu_lost"
UNREACHABLE = "#!/bin/sh\necho 'Unable to contact slurm controller' >&2; exit 1\n"


@pytest.fixture
def site(tmp_path, node):
    return Site(tmp_path, node)


@pytest.fixture
def worn_site(site, node):
    """The job's GPU awaits a reset, and still starts a process."""
    node.set(1, readings={"remap_pending": 1})
    exporter = site.start_daemon()
    becomes(lambda: exporter.verdict(1), "degraded row_remap_pending")
    return site


# The drain limit


def test_past_the_limit_an_unfit_node_takes_jobs_until_there_is_room(worn_site):
    worn_site.has_other_nodes(ours(WORN), "none", "none")
    worn_site.assert_no_hook_drains()
    assert worn_site.report().over_limit_at
    assert worn_site.run("healthcheck", drain_limit="50%") == drain(WORN)
    assert (worn_site.report().over_limit_at, bool(worn_site.report().drained_since)) == (None, True)
    assert worn_site.run("prolog", status=1) == []  # A node that is drained stays drained.


def test_only_drains_under_the_limit_use_it_up(worn_site):
    worn_site.has_other_nodes(ours(LOST), "new fans")
    assert worn_site.run("prolog", status=1) == drain(WORN)


def test_a_node_on_which_jobs_would_die_is_drained_past_the_limit(worn_site, node):
    worn_site.has_other_nodes(ours(WORN))
    assert worn_site.run("prolog") == []
    node.fail(1, cuCtxCreate=801)
    (update,) = worn_site.run("prolog", status=1)
    assert "probe_failed" in update


def test_a_node_that_loses_the_race_for_the_last_place_goes_back_into_service(worn_site):
    rival = f"echo 'o1|1|idle+drain|gpu:2|{ours(WORN)}' >\"$here/others\"\n"
    worn_site.program("scontrol", SCONTROL + rival)
    assert worn_site.run("prolog") == [*drain(WORN), "State=UNDRAIN Reason=resumed"]
    assert (bool(worn_site.report().over_limit_at), worn_site.report().drained_since) == (True, None)


def test_a_job_starts_on_a_working_node_if_the_limit_cannot_be_checked(worn_site):
    for name in ("scontrol", "sinfo"):
        worn_site.program(name, UNREACHABLE)
    assert worn_site.run("prolog") == []
    assert "Unable to contact" in worn_site.log


# The dry run


def test_a_dry_run_says_what_each_hook_would_do_and_changes_nothing(site, node):
    site.settings["dry_run"] = "yes"
    node.fail(1, cuCtxCreate=801)
    assert site.run("prolog") == []
    assert f"would drain n1: {ours('GPU 1: probe_failed')}" in site.log and "would stop job 77" in site.log
    assert site.run("healthcheck") == [] and "would drain n1" in site.log
    node.fail(1, cuCtxCreate=None)
    node.process(JOB, "python", in_job(77))
    node.run(1, JOB, 2000)
    assert site.run("epilog") == [] and f"job 77 left pid {JOB}" in site.log
    node.set(1, processes=[])
    site.stands("idle+drain", ours(LOST))
    assert site.run("healthcheck") == [] and "would resume n1" in site.log
    assert site.run("healthcheck", require_pass="/bin/true") == [] and "would start /bin/true" in site.log
    assert site.report().is_dry_run
    assert not [*node.state.glob("pause-*"), *node.state.glob("slurm-trial"), *node.state.glob("slurm-drain.json")]


# The way back


def drain_for_a_lost_gpu(site, node):
    node.xid(1, 79)
    assert site.run("healthcheck") == drain(LOST)


def test_a_down_node_is_resumed_only_after_a_new_boot(site, node):
    node.set(1, mode="prohibited")
    site.run("healthcheck")
    node.set(1, mode="default")
    site.stands("down+drain", f"{ours('GPU 1: compute_prohibited')} : Not responding")
    assert "it has not booted since" in site.run("healthcheck")[0]
    assert site.report().waiting_since
    node.reboot()
    (site.folder / "state").write_text("down+drain+not_responding\n")  # slurmd runs a health check before it registers
    assert site.run("healthcheck") == []
    (site.folder / "state").write_text("down+drain\n")
    assert site.run("healthcheck") == RESUME


@pytest.mark.parametrize(("boot_time", "is_resumed"), [(2000, True), (500, False)])
def test_without_its_records_a_down_node_goes_by_slurms_times(site, node, boot_time, is_resumed):
    drain_for_a_lost_gpu(site, node)
    node.reboot()
    shutil.rmtree(node.state)
    site.stands("down+drain", ours(LOST))
    (site.folder / "shown").write_text(f"   BootTime={boot_time} SlurmdStartTime=2000\n   Reason=x [root@1000]\n")
    assert (site.run("healthcheck") == RESUME) == is_resumed


def test_a_node_without_a_disk_comes_back_though_slurm_marks_it_down_after_its_first_health_check(site):
    site.stands("idle+drain+not_responding", ours(LOST))
    assert "slurmd has not registered yet" in site.run("healthcheck", boot_grace=10**9)[0]
    (site.folder / "state").write_text("down+drain\n")
    assert site.run("healthcheck") == RESUME


def test_a_planned_reboot_is_not_cancelled_and_the_node_comes_back_after_it(site):
    site.stands("mixed+drain+reboot_requested", ours(LOST))
    assert "a resume would cancel the reboot" in site.run("healthcheck")[0]
    assert site.report().waiting_since is None
    site.stands("idle+drain", f"{(site.folder / 'reason').read_text()} : reboot issued")
    assert site.run("healthcheck") == RESUME


def test_a_reason_without_a_drain_does_not_keep_a_broken_node_in_service(site, node):
    site.stands("mixed+reboot_requested", "kernel update")
    drain_for_a_lost_gpu(site, node)
    assert "kernel update" in site.log


def test_our_reason_does_not_outlive_a_resume_by_an_admin(site):
    site.stands("idle", ours(LOST))  # Slurm would use it again for a drain of its own.
    assert site.run("healthcheck") == ["Reason=resumed"]
    assert site.run("healthcheck") == []


def test_a_node_whose_reason_slurm_has_replaced_waits_for_an_admin(site, node):
    drain_for_a_lost_gpu(site, node)
    node.reboot()
    site.stands("idle+drain", "gres/gpu count reported lower than configured (1 < 2)")
    assert site.run("healthcheck") == []
    assert site.report().waiting_since
    site.stands("idle+drain", "card on order")
    assert site.run("healthcheck") == []
    assert site.report().drained_since is None


def test_slurms_drain_for_a_job_that_the_prolog_stopped_is_taken_over(site, node):
    site.stands("idle+drain", "Prolog error")
    assert site.run("healthcheck") == [], "some other Prolog has failed"
    node.set(1, mode="prohibited")
    for name in ("scontrol", "sinfo"):
        site.program(name, UNREACHABLE)
    site.run("prolog", status=1)
    site.program("scontrol", SCONTROL)
    site.program("sinfo", SINFO)
    assert site.run("healthcheck") == drain("GPU 1: compute_prohibited")
    node.set(1, mode="default")
    assert site.run("healthcheck") == RESUME


def test_a_leaked_process_needs_an_admin_even_while_other_jobs_run(site, node):
    node.process(JOB, "python", in_job(77))
    node.run(1, JOB, 2000)
    site.stands("mixed")
    site.run("epilog")
    assert site.report().drained_since and not site.report().waiting_since
    site.run("healthcheck")
    since = site.report().waiting_since
    site.run("healthcheck")
    assert since and site.report().waiting_since == since
