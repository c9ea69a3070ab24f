"""Repairs by the real hooks and daemon on a simulated node. Slurm's commands and nvidia-smi are stand-ins."""

import contextlib
import fcntl
import os
import signal
import time
from pathlib import Path

import pytest

from gpu_health.sources import slurm_hooks
from processes import command
from rig import JOB, becomes, soon
from slurm_stand_ins import Site, drain, ours

pytestmark = pytest.mark.slow

WORN, LOST = "GPU 1: row_remap_pending", "GPU 1: gpu_lost"
ADMIN = ", so an admin must decide"
REBOOTING = "Slurm is rebooting the node"
STILL_RESETTING = "repairing (reset): the reset has not ended yet"
# The reset lasts until the test gives it an exit status.
NVIDIA_SMI = """\
#!/bin/sh
here=${0%/*}
echo "$*" >>"$here/resets"
echo "In use by another client"
exit "$(cat "$here/outcome")"
"""


class RepairSite(Site):
    def __init__(self, folder, node):
        super().__init__(folder, node)
        self.program("nvidia-smi", NVIDIA_SMI)
        self.program("squeue", '#!/bin/sh\ncat "${0%/*}/queue"\n')
        os.mkfifo(folder / "outcome")
        (folder / "resets").touch()
        (folder / "queue").touch()
        self.settings |= {"repair": "reset, reboot", "require_pass": "/bin/true"}
        self.exporter = None

    def wear(self):
        self.node.read(1, remap_pending=1)
        self.exporter = self.exporter or self.start_daemon()
        soon(lambda: self.exporter.condition("row_remap_pending"))

    def lose(self):
        self.exporter = self.exporter or self.start_daemon()
        self.node.xid(1, 79)
        soon(lambda: self.exporter.condition("gpu_lost"))

    def start_reset(self, **settings):
        count = len(self.resets())
        self.run("healthcheck", **settings)
        becomes(lambda: len(self.resets()), count + 1)

    def end_reset(self, status=0, mends=True):
        if mends:
            self.node.read(1, remap_pending=0)
        (self.folder / "outcome").write_text(str(status))
        becomes(self.background, [])

    def boot(self):
        self.exporter.stop()
        self.node.reboot()
        self.exporter = self.start_daemon()
        (self.folder / "state").write_text("idle+drain\n")

    def check(self, **settings):
        """Runs a health check and all that it starts. Returns the drain reason."""
        self.run("healthcheck", **settings)
        becomes(self.background, [])
        return self.reason()

    def background(self, word=""):
        """The processes that the hooks have started and that still run."""
        marks = [f"{self.folder}/{name}" for name in ("settings", "nvidia-smi", "outcome")]
        found = []
        for file in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                line = file.read_text(errors="replace")
                found += [int(file.parent.name)] * (word in line and any(mark in line for mark in marks))
        return found

    def kill_background(self, word=""):
        for pid in self.background(word):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def reason(self):
        return (self.folder / "reason").read_text()

    def resets(self):
        return (self.folder / "resets").read_text().splitlines()

    def is_rebooting(self):
        return "reboot_requested" in (self.folder / "state").read_text()

    def events(self):
        return " ".join(event.kind for event in slurm_hooks.read_incidents(self.node.state).events)

    def standing(self):
        """The stage of the repair, and whether the node waits for an admin."""
        return self.report().repair_stage, self.report().waiting_since is not None

    def assert_untouched(self):
        assert (self.resets(), self.is_rebooting(), self.background()) == ([], False, [])


@pytest.fixture
def site(tmp_path, node):
    made = RepairSite(tmp_path, node)
    yield made
    made.kill_background()


def test_one_health_check_leads_to_a_reset_under_a_pause_a_test_and_a_resume(site, node):
    site.wear()
    site.start_reset()
    assert (site.resets(), node.driver_users()) == ([f"-i {node.gpus[1]['address']} -r"], set())
    assert site.run("healthcheck") == []
    assert site.reason() == ours(f"{WORN}; repairing (reset): resetting GPU 1")
    assert site.standing() == ("resetting", False)
    site.end_reset()
    assert (site.reason(), site.standing()) == ("none", (None, False))
    assert site.events() == "reset_started reset_done test_started test_passed returned_after_repair"
    assert slurm_hooks.read_incidents(node.state).outage_seconds["returned_after_repair"] > 0


@pytest.mark.parametrize("has_daemon", [True, False], ids=["daemon", "no daemon"])
def test_a_reset_ends_the_fault_of_an_xid_and_not_a_later_one(site, node, has_daemon):
    exporter = has_daemon and site.start_daemon()
    node.xid(1, 95)
    soon(lambda: not exporter or exporter.condition("xid_fault"))
    site.start_reset()
    site.end_reset()
    assert site.reason() == "none"
    node.log(node.xid_line(1, 95))
    soon(lambda: "xid_fault" in site.check(repair="no"))


def test_the_driver_may_ask_for_a_bus_reset(site, node):
    node.read(1, recovery_action=6)
    site.start_daemon()
    site.start_reset()
    assert site.resets()[0].endswith(" -r bus")


@pytest.mark.parametrize("is_sound", [True, False])
def test_by_default_the_repaired_card_must_pass_qualify(site, node, is_sound):
    node.set(1, stuck_bit=None if is_sound else (30000, 3, 1))
    site.wear()
    # The default qualify takes a minute, so this wrapper shortens it.
    site.program(
        "exporter", f'#!/bin/sh\n[ "$1" = qualify ] && set -- "$@" --for=2s\nexec {" ".join(node.program)} "$@"'
    )
    site.start_reset(require_pass="", exporter=site.folder / "exporter")
    site.end_reset()
    if is_sound:
        assert (site.reason(), site.exporter.status()["gpus"][1]["qualify"]["outcome"]) == ("none", "passed")
    else:
        stopped = f"GPU 1: qualify_failed; not resumed after reset: GPU 1 has failed qualify{ADMIN}"
        assert (site.check(), site.standing(), site.is_rebooting()) == (ours(stopped), ("gave_up", True), False)


def test_a_reboot_follows_a_reset_that_fails_and_then_the_repair_gives_up(site, node):
    site.wear()
    site.start_reset()
    site.end_reset(255, mends=False)
    rebooting = ours(f"{WORN}; repairing (reset and reboot): {REBOOTING}")
    assert (site.reason(), site.is_rebooting()) == (rebooting, True)
    assert (site.run("healthcheck"), site.standing()) == ([], ("rebooting", False))
    site.boot()
    site.check(boot_grace=10**9)
    assert site.standing() == ("checking", False)
    for _ in range(2):
        assert site.check() == ours(f"{WORN}; not resumed after reset and reboot: the fault is still there{ADMIN}")
    assert (len(site.resets()), site.is_rebooting(), site.standing()) == (1, False, ("gave_up", True))
    assert site.events() == "reset_started reset_failed reboot_started reboot_done gave_up"
    assert "In use by another client" in slurm_hooks.read_incidents(node.state).last("reset_failed").detail


def test_a_lost_gpu_gets_one_reboot_in_a_day(site):
    site.lose()
    assert site.check() == ours(f"{LOST}; repairing (reboot): {REBOOTING}")
    site.boot()
    assert site.check() == "none"
    assert site.events() == "reboot_started reboot_done test_started test_passed returned_after_repair"
    site.lose()
    assert f"{LOST}; not resumed: the hooks try no reboot until 2" in site.check()
    assert (site.is_rebooting(), site.standing()) == (False, ("gave_up", True))


def test_the_health_check_at_the_start_of_slurmd_is_enough_to_end_a_repair(site):
    site.lose()
    site.check()
    site.boot()
    (site.folder / "state").write_text("down+drain+reboot_issued\n")
    assert site.run("healthcheck") == []
    (site.folder / "state").write_text("idle+drain\n")  # slurmd has registered.
    becomes(site.reason, "none")


@pytest.mark.parametrize("is_mended", [True, False])
def test_a_node_without_a_disk_knows_from_its_reason_that_it_was_rebooted(site, node, is_mended):
    site.lose()
    site.check()
    for file in node.state.glob("slurm-*"):
        file.unlink()
    site.boot()
    if is_mended:
        assert site.check() == "none"
        assert site.events() == "reboot_started reboot_done test_started test_passed returned_after_repair"
        site.lose()
        assert "the hooks try no reboot until" in site.check()
    else:
        site.lose()
        assert site.check() == ours(f"{LOST}; not resumed after reboot: the fault is still there{ADMIN}")


def test_a_log_that_is_damaged_or_cannot_be_written_allows_no_step(site, node):
    site.lose()
    (log := node.state / slurm_hooks.INCIDENTS_FILE).write_text("{")
    assert "the hooks try no reboot until" in site.check()
    log.unlink()
    (node.state / f".{log.name}.draft").mkdir()
    assert "the reboot did not start: the step can't be saved" in site.check()
    site.assert_untouched()


def test_a_reboot_that_slurm_refuses_is_asked_for_again(site):
    site.lose()
    working = (site.folder / "scontrol").read_text()
    site.program("scontrol", working.replace("reboot:n1)", "reboot:n1) echo RebootProgram is not defined; exit 1;"))
    assert site.check() == ours(f"{LOST}; not resumed: the reboot did not start: RebootProgram is not defined")
    assert site.standing() == ("gave_up", True)
    since = site.report().waiting_since
    site.check()
    assert site.report().waiting_since == since
    site.program("scontrol", working)
    assert (site.check(), site.events()) == (ours(f"{LOST}; repairing (reboot): {REBOOTING}"), "gave_up reboot_started")


def test_a_reboot_that_slurm_carries_out_after_an_error_counts(site):
    site.lose()
    working = (site.folder / "scontrol").read_text()
    site.program("scontrol", working.replace("reboot:n1)", "reboot:n1) echo Socket timed out; exit 1;"))
    site.check()
    site.stands("idle+drain+reboot_requested", ours(f"{LOST}; repairing (reboot): {REBOOTING}"))
    site.check()
    assert site.events() == "gave_up reboot_started"


def test_a_health_check_that_hangs_keeps_no_other_from_draining_the_node(site, node):
    site.lose()
    with (node.state / "slurm-healthcheck.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert site.check(check_timeout=12) == ours(LOST)
    site.assert_untouched()


def test_a_reset_that_hangs_is_killed_and_a_reboot_follows(site, node):
    site.wear()
    site.start_reset(reset_timeout=8)
    becomes(site.background, [])
    assert (site.is_rebooting(), site.events()) == (True, "reset_started reset_failed reboot_started")


def test_a_reset_that_is_killed_is_not_repeated(site):
    site.wear()
    site.start_reset()
    site.kill_background("gpu-health-reset")  # Only the shell is killed, so the reset goes on.
    assert (site.run("healthcheck"), site.standing()) == ([], ("resetting", False))
    site.kill_background()
    becomes(site.background, [])
    site.check()
    assert (len(site.resets()), site.is_rebooting()) == (1, True)


def test_a_reset_does_not_outlive_its_pause(site, node):
    site.wear()
    site.start_reset()
    starts_with_python = (pid for pid in site.background("\0pause\0") if command(pid).startswith(node.program[0]))
    os.kill(next(starts_with_python), signal.SIGKILL)
    becomes(site.background, [])
    assert site.events() == "reset_started reset_failed reboot_started"


def test_a_job_does_not_start_during_a_reset_on_a_node_that_an_admin_has_resumed(site):
    site.wear()
    site.start_reset()
    site.stands("mixed")
    assert site.run("healthcheck") == []
    assert site.run("prolog", 1, prolog_timeout=4) == drain(f"GPU 1: reset_required; {STILL_RESETTING}")
    (site.folder / "state").write_text("idle+drain\n")
    site.end_reset()
    assert site.events() == "reset_started reset_done test_started test_passed returned_after_repair"


def test_a_job_does_not_start_during_a_reset_whose_log_is_lost(site, node):
    site.wear()
    site.start_reset()
    (node.state / slurm_hooks.INCIDENTS_FILE).unlink()
    site.stands("mixed")
    site.run("prolog", 1, prolog_timeout=4)
    assert "job 77 may not start: reset_required" in site.log


def test_a_node_is_left_alone_while_anyone_uses_it(site, node):
    site.wear()

    def waits(why, needs_admin=True):
        assert site.check() == ours(f"{WORN}; not resumed: a reset of GPU 1 {why}")
        assert site.standing() == ("waiting", needs_admin)
        site.assert_untouched()
        (site.folder / "state").write_text("idle+drain\n")

    site.stands("mixed")
    waits("follows once the jobs have ended", needs_admin=False)
    site.has_steps(5)  # a suspended job
    waits("follows once the jobs have ended")
    site.has_steps()
    for state, why in {
        "idle+drain+completing": "a job is still ending",
        "idle+drain+maintenance": "the node is reserved for maintenance",
        "idle+drain+power_down": "Slurm is about to power the node down",
    }.items():
        (site.folder / "state").write_text(f"{state}\n")
        waits(f"must wait, because {why}")
    (site.folder / "queue").write_text("SUSPENDED\n")
    waits("must wait, because the node is in use")
    node.run(0, JOB, 900)
    soon(lambda: site.exporter.status()["gpus"][0]["processes"])
    waits(f"must wait, because pid {JOB} has GPU 0")
    node.set(0, processes=[], graphics=[(JOB, 900, None)])
    soon(lambda: not site.exporter.status()["gpus"][0]["processes"])
    waits("must wait, because GPU 0 is in use")


def test_a_process_on_a_lost_gpu_keeps_the_reboot_away(site, node):
    (node.procfs / f"{JOB}/fd").mkdir()
    (node.procfs / f"{JOB}/fd/9").symlink_to("/dev/nvidia-uvm")
    site.lose()
    assert site.check() == ours(f"{LOST}; not resumed: a reboot must wait, because pid {JOB} has CUDA open")
    site.assert_untouched()


def test_nothing_is_repaired_unasked_in_a_dry_run_or_for_an_admin(site, node):
    site.wear()
    assert site.run("healthcheck", dry_run="yes") == []
    assert "dry run: would repair n1 with a reset of GPU 1, once it is empty" in site.log
    assert site.check(repair="no") == site.check(dry_run="yes") == site.check(fail_on="no_such_reason") == ours(WORN)
    assert node.command("pause").returncode == 0
    assert "repairing" not in site.check()
    assert node.command("resume").returncode == 0
    site.stands("idle+drain", "card on order")
    assert site.check() == "card on order"
    site.assert_untouched()
    site.stands("idle")
    node.read(1, remap_pending=0)
    becomes(site.exporter.verdicts, ["ready", "ready"])
    assert (site.check(), site.events()) == ("none", "returned_by_admin")


def test_a_node_with_a_card_to_replace_is_not_repaired(site, node):
    node.read(0, remap_failed=1)
    site.wear()
    assert site.check().endswith(f"{WORN}; not resumed: GPU 0 must be replaced{ADMIN} (auto)")
    site.assert_untouched()


def test_a_card_to_replace_gets_no_reboot_when_it_is_lost_before_a_health_check_sees_it(site, node):
    node.read(1, remap_failed=1)
    site.exporter = site.start_daemon()
    soon(lambda: site.exporter.condition("row_remap_failed"))
    site.lose()
    assert site.check().endswith(f"not resumed: GPU 1 must be replaced{ADMIN} (auto)")
    site.assert_untouched()


def test_a_card_that_keeps_failing_is_not_repaired(site):
    for _ in range(2):
        site.lose()
        site.boot()
    site.stands("idle")
    site.lose()
    soon(lambda: site.exporter.condition("fault_recurring"))
    assert f"GPU 1 keeps failing{ADMIN}" in site.check()
    site.assert_untouched()


def test_a_repair_waits_for_a_place(site):
    site.lose()
    waiting = ours(f"{LOST}; not resumed: a reboot follows once repair-limit allows it")
    site.has_other_nodes(ours(f"{WORN}; repairing (reset): resetting GPU 1"), "none")
    assert (site.check(), site.standing()) == (waiting, ("waiting", False))
    # Another node asks for the place just before this node does.
    site.has_other_nodes("none", "none")
    claim = f"o9|{int(time.time()) - 60}|idle+drain|gpu:2|" + ours(f"{LOST}; repairing: about to start")
    rival = f"""echo '{claim}' >"$here/others"\n"""
    site.program("scontrol", (site.folder / "scontrol").read_text() + f'[ -z "$*" ] || {rival}')
    assert site.check() == waiting
    site.assert_untouched()
    site.check(repair_limit=2)
    assert site.is_rebooting()
