"""The hooks and the real exporter on a simulated node. Only Slurm's two commands are stand-ins."""

import json
import os
import shlex
import shutil
import subprocess
import threading
import time

import bcrypt
import pytest
import trustme

from other_daemons import http_daemon, older_status, socket_daemon
from qualifying import announced_run, record
from rig import JOB, PATIENCE, Node, becomes, soon
from slurm_site import HOOKS, in_job
from slurm_stand_ins import RESUME, SINFO, Site, both_ways, drain, ours

FOREVER = 9_000_000_000


@pytest.fixture
def site(tmp_path, node):
    return Site(tmp_path, node)


# Draining


@both_ways
def test_a_bad_gpu_drains_the_node_and_stops_only_its_own_job(site, node, has_daemon):
    node.set(1, mode="prohibited")
    if has_daemon:
        site.start_daemon()
    assert site.run("prolog", gpus="1") == []
    for hook, status in (("healthcheck", 0), ("prolog", 1), ("epilog", 0)):
        site.stands("idle")
        assert site.run(hook, status) == drain("GPU 1: compute_prohibited")


@pytest.mark.slow
def test_on_a_booting_node_only_the_prolog_acts(site, node):
    node.fail(None, nvmlInitWithFlags=9)
    site.start_daemon()
    site.assert_no_hook_drains(("healthcheck", "epilog"), boot_grace=FOREVER)
    assert site.run("prolog", status=1, boot_grace=FOREVER) == drain("driver_not_loaded")


@pytest.mark.slow
def test_nothing_drains_during_a_pause_though_a_fault_is_known(site, node):
    exporter = site.start_daemon()
    node.xid(1, 79)
    becomes(lambda: exporter.verdict(1), "unavailable gpu_lost")
    node.command("pause")
    assert node.command("check", "--url", exporter.url).returncode == 1
    site.assert_no_hook_drains()


@pytest.mark.slow
def test_a_node_without_any_gpu_drains_only_if_slurm_gives_it_some(tmp_path, make_node):
    site = Site(tmp_path, make_node(gpus=0))
    site.node.fail(None, nvmlInitWithFlags=9)
    exporter = site.start_daemon("--expect.gpus=2")
    assert exporter.node_reasons() == {"driver_not_loaded", "gpu_missing"}
    site.configure(gres="", gres_conf="")
    assert site.run("healthcheck") == []
    site.configure(gres_conf="AutoDetect=rsmi")
    site.assert_no_hook_drains()
    site.configure()
    (update,) = site.run("healthcheck")
    assert "gpu_missing" in update
    site.run("prolog", status=1)


@pytest.mark.slow
def test_a_broken_nvidia_driver_stops_no_job_where_slurm_has_no_nvidia_gpu(tmp_path, make_node):
    site = Site(tmp_path, make_node(gpus=0))
    site.node.fail(None, nvmlInitWithFlags=18)
    assert site.start_daemon().node_reasons() == {"driver_mismatch"}
    site.configure(gres_conf="AutoDetect=rsmi")
    assert site.run("prolog") == []
    site.configure()
    assert site.run("prolog", status=1) == drain("driver_mismatch; gpu_missing")


@pytest.mark.slow
def test_a_gpu_that_needs_a_reset_takes_no_job_until_it_has_been_reset(site, node):
    node.set(1, readings={"remap_pending": 1})
    exporter = site.start_daemon()
    becomes(lambda: exporter.verdict(1), "degraded row_remap_pending")
    assert site.run("prolog", status=1) == drain("GPU 1: row_remap_pending")
    assert site.run("healthcheck") == []
    node.set(1, readings={"remap_pending": 0})
    becomes(lambda: site.run("healthcheck"), RESUME)


@pytest.mark.slow
def test_cant_tell_neither_drains_nor_resumes(site, node):
    for slot in (0, 1):
        node.fail(slot, nvml=999)
    exporter = site.start_daemon()
    becomes(lambda: exporter.status()["gpus"][1]["state"], "unknown")
    site.assert_no_hook_drains()
    site.stands("idle+drain", ours("GPU 1: gpu_lost"))
    assert site.run("healthcheck") == drain(
        "GPU 1: gpu_lost; not resumed: the exporter can't tell whether the GPUs work"
    )


@pytest.mark.slow
def test_only_our_own_reason_is_rewritten_and_only_when_it_changes(site, node):
    node.set(1, mode="prohibited")
    site.start_daemon()
    site.stands("idle+drain", "new fans")
    assert site.run("healthcheck") == site.run("prolog", status=1) == site.run("epilog") == []
    site.stands("idle+drain", ours("GPU 0: gpu_lost"))
    assert site.run("healthcheck") == drain("GPU 1: compute_prohibited")
    assert site.run("healthcheck") == []


@pytest.mark.slow
def test_a_daemon_that_is_gone_is_replaced_by_a_check(site, node):
    site.start_daemon().stop()
    node.set(1, mode="prohibited")
    assert site.run("healthcheck") == drain("GPU 1: compute_prohibited")
    assert "checking without the daemon" in site.log


@pytest.mark.slow
def test_a_daemon_with_tls_and_a_login_is_asked(site, node):
    folder, authority = site.folder, trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    hashed = bcrypt.hashpw(b"secret", bcrypt.gensalt(4)).decode()
    (folder / "login").write_text("slurm:secret\n")
    (folder / "web.yml").write_text(
        f"tls_server_config: {{cert_file: server.pem, key_file: server.pem}}\nbasic_auth_users: {{slurm: '{hashed}'}}\n"
    )
    exporter = node.start(f"--web.config.file={folder}/web.yml", "--expect.gpus=3", ready=False)
    site.settings["url"] = f"https://127.0.0.1:{exporter.port}"
    flags = shlex.join([f"--url.ca-file={folder}/ca.pem", f"--url.login-file={folder}/login"])
    becomes(lambda: site.run("healthcheck", url_flags=flags), drain("gpu_missing"))
    assert "without the daemon" not in site.log


# Trouble of our own


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"exporter": "no-such-program"}, "it was not found"),
        ({"exporter": "false"}, "it exited with 1"),
        ({"exporter": "sh -c 'kill -SEGV $$'"}, "it exited with 139"),
        ({"accept_demo": "no"}, "simulated"),
    ],
)
def test_trouble_of_our_own_is_reported_and_stops_no_job(site, node, settings, said):
    node.state.mkdir()
    node.set(1, mode="prohibited")
    assert site.run("prolog", **settings) == []
    assert said in site.log and said in site.trouble("prolog")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"fail_on": "nonsense"}, "fail-on: 'nonsense' is not"),
        ({"url": "ftp://127.0.0.1"}, "--url: expected"),
        ({"numbering": "nvml"}, "numbering: expected"),
        ({"colour": "blue"}, "colour: not a setting"),
        ({"daemon_flags": "--poll.interval=often"}, "daemon-flags: --poll.interval: expected"),
    ],
)
@pytest.mark.parametrize("hook", ["prolog", "healthcheck"])
def test_a_mistake_in_the_settings_is_reported_and_the_hooks_still_protect(site, node, settings, said, hook):
    if flag := settings.get("daemon_flags"):
        settings = {"daemon_flags": shlex.join([flag, *node.paths()])}
    node.set(1, mode="prohibited")
    assert site.run(hook, status=int(hook == "prolog"), **settings) == drain("GPU 1: compute_prohibited")
    assert said in site.trouble(hook)


@pytest.mark.slow
def test_an_exporter_setting_that_names_no_program_gives_the_default(site, node):
    site.program("gpu-health-exporter", f'#!/bin/sh\nexec {shlex.join(node.program)} "$@"\n')
    node.set(1, mode="prohibited")
    assert site.run("prolog", status=1, exporter="gpu-helth-exporter") == drain("GPU 1: compute_prohibited")
    assert "there is no program 'gpu-helth-exporter'" in site.trouble("prolog")


def test_bad_daemon_flags_are_reported_in_the_state_folder_that_they_name(site, node):
    site.run("healthcheck", daemon_flags=shlex.join([*node.paths(), "--expect.gpus=many"]))
    assert "daemon-flags: --expect.gpus: expected" in site.trouble("healthcheck")


@pytest.mark.parametrize("mistake", ["--config.file=/nonexistent", "--no-such-flag", "--help"])
def test_beside_a_daemon_the_prolog_protects_jobs_despite_a_mistake_in_the_daemons_settings(site, node, mistake):
    node.set(1, mode="prohibited")
    site.start_daemon()
    flags = shlex.join([mistake, *node.paths()])
    assert site.run("prolog", status=1, daemon_flags=flags) == drain("GPU 1: compute_prohibited")
    assert "daemon-flags: " in site.trouble("prolog")
    site.run("healthcheck")
    assert site.trouble("prolog") == ""


def test_an_older_daemon_is_not_believed_and_the_hooks_check_without_it(site, node):
    healthy = older_status(json.loads(node.command("check", "--format=json").stdout))
    probes = {"status": healthy, "outcomes": {gpu["uuid"]: "passed" for gpu in healthy["gpus"]}, "held_by": []}
    node.set(1, mode="prohibited")
    with http_daemon(healthy) as url, socket_daemon(node.state, probes):
        for hook, status in (("healthcheck", 0), ("prolog", 1), ("epilog", 0)):
            site.stands("idle")
            assert site.run(hook, status, url=url) == drain("GPU 1: compute_prohibited")
            assert "the daemon is older than this command" in site.log
        node.set(1, mode="default")
        (update,) = site.run("healthcheck", url=url)
        assert "has not passed a probe yet" in update, "its probes are no reason to resume the node"


@pytest.mark.slow
def test_trouble_shows_in_the_daemons_metrics_until_it_is_mended(site):
    exporter = site.start_daemon()

    def hooks_work():
        return exporter.value("gpu_exporter_source_up", source="slurm_hooks")

    assert hooks_work() is None
    site.run("prolog", numbring="pci")
    site.run("epilog", exporter="no-such-program")
    becomes(hooks_work, 0)
    assert "numbring: not a setting" in exporter.status()["sources"]["slurm_hooks"]["detail"]
    site.run("healthcheck")
    becomes(hooks_work, 1)


@pytest.mark.parametrize(
    "line", ["\ufeffEXPORTER: '{} one' \"$two\"  # it's here\r", "exporter = false\nexporter={}\\ one '$two'"]
)
def test_the_script_reads_the_command_as_the_exporter_would_and_expands_nothing(site, line):
    site.program("noted one", '#!/bin/sh\necho "$PYTHONPATH$*" >"${0%/*}/noted"\n')
    (file := site.folder / "settings").write_text(line.format(site.folder / "noted") + "\n")
    (link := site.folder / "50-gpu").symlink_to(HOOKS / "healthcheck")
    subprocess.run([link, file], env={"PYTHONPATH": "/a/jobs"}, check=True, timeout=PATIENCE)
    assert (site.folder / "noted").read_text() == f"$two slurm healthcheck {file}\n"


@pytest.mark.parametrize("hook", ["prolog", "epilog", "healthcheck"])
def test_a_script_that_was_copied_alone_says_so_and_exits_0(site, hook):
    shutil.copy(HOOKS / hook, site.folder)
    assert site.run(hook, hooks=site.folder) == []
    assert "run-hook" in site.log


@pytest.mark.slow
def test_a_job_is_stopped_even_if_the_controller_does_not_answer(site, node):
    node.set(1, mode="prohibited")
    for name in ("scontrol", "sinfo"):
        site.program(name, "#!/bin/sh\necho 'Unable to contact slurm controller' >&2; exit 1\n")
    site.run("prolog", status=1)
    assert "Unable to contact" in site.log


@pytest.mark.slow
def test_a_daemon_on_another_state_folder_is_reported_and_its_faults_count(site, node):
    exporter = site.start_daemon("--xid.severity=31=critical")
    node.xid(1, 31)
    becomes(lambda: exporter.verdict(1), "unavailable xid_fault")
    flags = shlex.join([*node.paths(), f"--state.dir={site.folder}/elsewhere"])
    assert site.run("prolog", status=1, daemon_flags=flags) == drain("GPU 1: xid_fault")
    assert "daemon-flags must name its state folder" in site.log


# The Prolog


@pytest.mark.slow
@both_ways
def test_the_prolog_finds_failing_contexts_on_an_exclusive_gpu_and_a_passed_probe_ends_the_drain(
    site, node, has_daemon
):
    site.set_exclusive()
    if has_daemon:
        site.start_daemon()
    node.fail(1, cuCtxCreate=999)
    assert site.run("prolog", status=1) == drain("GPU 1: probe_failed")
    assert site.run("healthcheck") == []
    node.fail(1, cuCtxCreate=None)
    tried = len(node.journal("context"))
    site.stands("mixed+drain", ours("GPU 1: probe_failed"))
    assert site.run("healthcheck") != RESUME
    site.stands("idle+drain", ours("GPU 1: probe_failed"))
    site.has_steps(78)  # suspended
    assert site.run("healthcheck") != RESUME
    assert len(node.journal("context")) == tried
    site.has_steps()
    assert site.run("healthcheck") == RESUME
    assert site.probed() == {1}


@pytest.mark.slow
def test_the_prolog_pauses_only_the_probes_of_the_jobs_gpu(site, node):
    site.run("prolog")
    assert site.probed() == {1}
    site.start_daemon("--probe.interval=200ms")
    soon(lambda: len(node.journal("launch", gpu=0)) > 2)
    assert len(node.journal("context", gpu=1)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("configuration", "env"),
    [
        ({"gres_conf": ""}, {}),
        ({"gres": "gpu:2,shard:16"}, {}),
        ({}, {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "50"}),
    ],
    ids=["numbering in doubt", "shards", "mps"],
)
def test_a_gpu_that_may_be_anothers_is_probed_only_in_default_mode(site, node, configuration, env):
    site.configure(**configuration)
    site.set_exclusive()
    node.run(0, JOB, 2000)
    assert site.run("prolog", env=env) == []
    assert site.probed() == set()
    assert ("`numbering`" in site.log) == ("gres_conf" in configuration)
    node.set(1, mode="default")
    node.fail(1, cuCtxCreate=999)
    assert site.run("prolog", status=1, env=env) == drain("GPU 1: probe_failed")
    assert "`numbering`" not in site.log


@pytest.mark.slow
@both_ways
def test_a_holder_stops_the_job_and_keeps_the_node_out_until_it_leaves(site, node, has_daemon):
    site.set_exclusive()
    if has_daemon:
        site.start_daemon("--poll.interval=1m")
    node.run(1, JOB, 2000)
    assert site.run("prolog", status=1, held_wait=0) == drain("GPU 1: exclusive_held")
    assert site.run("healthcheck") == []
    node.set(1, processes=[])
    assert site.run("healthcheck") == RESUME


@pytest.mark.slow
def test_a_holder_stops_the_job_though_cuda_is_too_slow_for_a_probe(site, node):
    site.set_exclusive()
    node.run(1, JOB, 2000)
    exporter = site.start_daemon()
    becomes(lambda: exporter.status()["gpus"][1]["state"], "busy")
    node.fail(1, cuInit="hang")
    assert site.run("prolog", status=1, prolog_timeout=8) == drain("GPU 1: exclusive_held")


@pytest.mark.slow
def test_a_holder_that_leaves_in_time_stops_no_job(site, node):
    site.set_exclusive()
    node.run(1, JOB, 2000)

    def leave():
        soon(lambda: len(node.journal("nvml_open")) > 2)
        node.set(1, processes=[])

    (leaving := threading.Thread(target=leave)).start()
    assert site.run("prolog", held_wait=100) == []
    leaving.join()
    assert site.probed() == {1}


@pytest.mark.slow
def test_a_job_on_a_mig_instance_has_only_that_probed(site, node):
    node.set(1, mig=True, instances=2)
    second = f"MIG-{node.gpus[1]['uuid'][4:-2]}02"
    assert site.run("prolog", env={"CUDA_VISIBLE_DEVICES": second}) == []
    assert [(entry["gpu"], entry["instance"]) for entry in node.journal("context")] == [(1, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(("has_daemon", "number"), [(True, "1"), (False, "0")])  # whatever the number says
def test_hooks_inside_the_jobs_cgroup_check_the_gpu_that_they_see(site, node, has_daemon, number):
    site.set_exclusive()
    if has_daemon:
        site.start_daemon("--expect.gpus=2")
    # The job's view of the node: NVML lists only its GPU, and the bus still has both.
    inside = Node(site.folder / "inside")
    inside.set(0, listed=False)
    inside.set(1, mode="exclusive_process")
    inside.process("self", "sh", "0::/system.slice/slurmstepd.scope/job_77/step_extern/slurm")
    flags = [*inside.paths(), f"--state.dir={node.state}", "--expect.gpus=2"]
    site.settings |= {"exporter": shlex.join(inside.program), "daemon_flags": shlex.join(flags)}
    prober = node if has_daemon else inside

    site.assert_no_hook_drains(("prolog", "epilog"), gpus=number)
    assert {entry["gpu"] for entry in prober.journal("context")} == {1}
    prober.fail(1, cuCtxCreate=999)
    label = 1 if has_daemon else node.gpus[1]["address"]
    assert site.run("prolog", status=1, gpus=number) == drain(f"GPU {label}: probe_failed")
    if not has_daemon:
        site.stands("idle")
        inside.fail(None, nvmlInitWithFlags=18)
        assert site.run("prolog", status=1, gpus=number) == drain("driver_mismatch")


def test_a_job_without_gpus_costs_no_check(site, node):
    assert site.run("prolog", gpus="") == site.run("epilog", gpus="") == []
    assert not node.journal("nvml_open")
    assert not node.state.exists()


@pytest.mark.slow
@pytest.mark.parametrize("call", ["nvmlInitWithFlags", "cuLaunchKernel"])
def test_when_time_runs_out_the_job_starts_and_no_context_is_left(site, node, call):
    site.set_exclusive()
    node.fail(None, **{call: "hang"})
    assert site.run("prolog", prolog_timeout=4) == []
    becomes(node.driver_users, set(), within=0 if call == "cuLaunchKernel" else PATIENCE)


# The way back


@pytest.mark.slow
def test_a_card_that_is_gone_after_the_reboot_is_left_to_an_admin(site, node):
    node.xid(0, 79)
    assert site.run("healthcheck") == drain("GPU 0: gpu_lost")
    node.set(0, listed=False, on_bus=False)
    node.reboot()
    gone = f"the card {node.gpus[0]['uuid']} is gone, so an admin must decide"
    assert site.run("healthcheck") == drain(f"gpu_missing; not resumed: {gone}")
    assert site.report().waiting_since

    site.configure(gres="gpu:1")  # Slurm no longer misses the card
    node.set(1, mode="prohibited")  # another fault takes its place in the reason, but not in the record
    assert site.run("healthcheck") == drain("GPU 0: compute_prohibited")
    node.set(1, mode="default")
    assert site.run("healthcheck") == drain(f"GPU 0: compute_prohibited; not resumed: {gone}")
    node.repair(0)
    assert "the setting resume is off" in site.run("healthcheck", resume="false")[0]
    assert "the hooks' settings have a mistake" in site.run("healthcheck", resume="perhaps")[0]
    assert site.run("healthcheck") == RESUME
    assert site.report().drained_since is None


@pytest.mark.slow
def test_a_drain_that_the_released_hooks_wrote_needs_a_probe_too(site, node):
    site.stands("idle+drain", ours("GPU 1: gpu_lost"))
    node.run(0, JOB, 2000)  # that the other GPU can't be probed doesn't matter
    assert site.run("healthcheck") == RESUME
    assert site.probed() == {1}


@pytest.mark.slow
def test_a_drain_that_changes_hands_during_the_check_stays(site, node):
    site.stands("idle+drain", ours("GPU 1: gpu_lost"))
    site.program("sinfo", SINFO + '[ -e "$here/asked" ] && printf mine >"$here/reason"; touch "$here/asked"\n')
    assert site.run("healthcheck") == []
    assert site.probed() == {1}


# The Epilog


@pytest.mark.slow
def test_a_process_of_the_job_is_a_leftover_until_it_ends(site, node):
    node.process(JOB, "python", in_job(77))
    node.run(1, JOB, 2000)
    finding = f"GPU 1: job 77 left pid {JOB}"
    assert site.run("epilog", leftover_wait=0) == []
    assert site.run("epilog") == drain(finding)
    assert site.run("healthcheck") == []
    node.set(0, mode="prohibited")
    assert site.run("healthcheck") == drain(f"GPU 0: compute_prohibited; {finding}")
    node.set(0, mode="default")
    node.set(1, processes=[])
    assert site.run("healthcheck") == RESUME


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "after_mib", "expected"),
    [("idle", 4096, []), ("idle", 6096, drain("GPU 1: job 77 left 2000 MiB")), ("mixed", 6096, [])],
)
def test_only_memory_that_grew_during_the_last_job_is_its_leftover(site, node, state, after_mib, expected):
    node.set(1, leaked_mib=4096)
    site.run("prolog")
    node.set(1, leaked_mib=after_mib)
    site.stands(f"{state}+completing")
    assert site.run("epilog") == expected
    assert not list(node.state.glob("slurm-job-*"))


@pytest.mark.slow
def test_memory_on_its_way_out_is_no_leftover(site, node):
    node.set(1, leaked_mib=60000)

    def free():
        soon(lambda: len(node.journal("nvml_open")) > 1)
        node.set(1, leaked_mib=0)

    (freeing := threading.Thread(target=free)).start()
    assert site.run("epilog", leftover_wait=30) == []
    freeing.join()


# Qualify, and the pass that a site may require


@pytest.mark.slow
@both_ways
def test_the_prolog_ends_a_qualify_and_probes_the_gpu(site, node, has_daemon):
    site.set_exclusive()
    if has_daemon:
        site.start_daemon()
    with announced_run(node, 1) as run:
        assert site.run("prolog") == []
        assert run.stdout.read() == "a probe that reserves the GPUs\n"
    assert len(node.journal("context", gpu=1)) == 2


@pytest.mark.slow
def test_a_qualify_that_does_not_end_stops_the_job_and_is_no_leftover(site, node):
    site.start_daemon()
    with announced_run(node, 1, "deaf"):
        assert site.run("prolog", 1, prolog_timeout=15) == drain("GPU 1: qualifying")
        assert site.run("epilog") == []
    soon(lambda: site.run("healthcheck", require_pass="false") == RESUME)


@pytest.mark.slow
def test_an_admins_qualify_is_left_to_run_and_its_pass_counts(site, node):
    site.start_daemon()
    site.settings["require_pass"] = "qualify"
    record(node, 1, "failed")
    assert site.run("healthcheck") == drain("GPU 1: qualify_failed")
    assert node.command("clear").returncode == 0
    with announced_run(node, 1) as run:
        being_tested = drain("GPU 1: qualify_failed; not resumed: qualify is testing the GPUs")
        assert (site.run("healthcheck"), run.poll(), site.report().waiting_since) == (being_tested, None, None)
        seen = float((node.state / "slurm-fault-seen").read_text())
        soon(lambda: time.time() > seen + 1)  # the status document counts in seconds
        record(node, 1, "passed")
    assert site.run("healthcheck") == RESUME
    assert not (node.state / "slurm-trial").exists()


@pytest.mark.slow
def test_a_sites_test_waits_for_the_jobs_runs_once_and_is_not_repeated_when_it_fails(site, node):
    site.start_daemon()
    runs, verdict = site.folder / "runs", site.folder / "verdict"
    site.program("burn", f'#!/bin/sh\necho $CUDA_VISIBLE_DEVICES >>"{runs}"\nexit "$(cat "{verdict}")"\n')
    os.mkfifo(verdict)
    site.settings["require_pass"] = "burn"
    site.stands("mixed+drain", ours("GPU 1: xid_fault"))
    waits = "GPU 1: xid_fault; not resumed: the node must pass the site's test, "
    assert site.run("healthcheck") == drain(f"{waits}once its jobs have ended")
    (site.folder / "state").write_text("idle+drain\n")
    assert f"{waits}which began at 2" in site.run("healthcheck")[0]
    assert site.run("healthcheck") == []
    verdict.write_text("1")
    soon(lambda: (node.state / "slurm-trial").read_text().endswith("\n1\n"))
    failed = "GPU 1: xid_fault; not resumed: the site's test failed with exit status 1, so an admin must decide"
    assert site.run("healthcheck") == drain(failed)
    assert runs.read_text().split() == [node.gpus[1]["uuid"]]


@pytest.mark.slow
def test_a_sites_test_is_ended_for_a_job_on_a_node_that_was_resumed_by_hand(site, node):
    site.start_daemon()
    site.stands("idle+drain", ours("GPU 1: xid_fault"))
    assert "which began at" in site.run("healthcheck", require_pass="sleep 120")[0]
    site.stands("mixed")
    assert site.run("prolog") == []
    assert (node.state / "slurm-trial").read_text().endswith("\n143\n")
