"""`slurm check-settings` says what is not wired, and which of Slurm's settings defeat the hooks."""

import re
import shlex
import shutil

import pytest

from gpu_health.slurm import settings
from gpu_health.slurm.exporter import load_daemon_settings
from gpu_health.slurm.setup_check import rules
from gpu_health.slurm.setup_check.advice import ConfFile
from gpu_health.slurm.setup_check.site import Site
from programs import ROOT
from rig import run
from slurm_site import HOOKS

MANUAL = re.search(r"```ini\n(.*?)```", (ROOT / "docs/schedulers.md").read_text(), re.DOTALL)[1]
INSTALL_LINES = MANUAL.replace("/usr/share/gpu-health-exporter/slurm", str(HOOKS))
CLUSTER = "GresTypes=gpu\nTaskPlugin=task/cgroup\nNodeName=n1 Gres=gpu:2\n"


class Files:
    """A site that has followed the manual. The lines of a test are in an included file, and replace the manual's."""

    def __init__(self, folder):
        self.folder = folder
        self.hooks_conf = folder / "slurm-hooks.conf"
        (folder / "cgroup.conf").write_text("ConstrainDevices=yes\n")
        (folder / "gres.conf").write_text("Name=gpu File=/dev/nvidia[0-1]\n")
        for program in ("gpu-health-exporter", "scontrol"):
            self.script(program, "")

    def script(self, name, text):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{self.fill(text)}\n")
        path.chmod(0o755)
        return path

    def fill(self, text):
        return text.replace("OURS", str(HOOKS)).replace("HERE", str(self.folder))

    def write(self, lines="", hooks="", release="24.11.5", without=()):
        replaced = {key.lower() for key in (*re.findall(r"^(\w+)=", lines, re.MULTILINE), *without)}
        kept = [
            line
            for line in (CLUSTER + INSTALL_LINES).splitlines()
            if line.split("=")[0].strip().lower() not in replaced
        ]
        (self.folder / "slurm.conf").write_text("\n".join([*kept, "Include site.conf"]))
        (self.folder / "site.conf").write_text(self.fill(lines))
        self.script("sinfo", f"echo slurm-wlm {release}")
        self.hooks_conf.write_text(f"{hooks}\npath = {self.folder}\nslurm-conf = {self.folder}/slurm.conf\n")

    def check(self, *arguments, **keywords):
        """Returns the kinds of the advice, and all of its text."""
        self.write(*arguments, **keywords)
        hook_settings, mistakes = settings.load(self.hooks_conf)
        assert not mistakes
        daemon = load_daemon_settings(hook_settings.daemon_flags).settings
        found = rules.check(Site(self.hooks_conf, hook_settings, daemon, [], ConfFile(self.folder / "slurm.conf")))
        text = "".join(f"{each.problem} {' '.join(' '.join(change) for change in each.changes)}\n" for each in found)
        return [each.kind for each in found], text.replace(str(self.folder), "HERE").replace(str(HOOKS), "OURS")

    def command(self, *flags):
        return run("slurm", "check-settings", self.hooks_conf, *flags, env={"SLURMD_NODENAME": "n1"})


@pytest.fixture
def files(tmp_path, monkeypatch):
    (folder := tmp_path / "etc").mkdir()
    monkeypatch.setattr(settings, "FOLDER", folder)
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    return Files(folder)


@pytest.mark.parametrize(
    "lines",
    [
        "",
        "HealthCheckNodeState=cycle",
        "HealthCheckNodeState=IDLE,ANY",
        "PrologEpilogTimeout=90 HealthCheckTimeout=60",
        "PrologEpilogTimeout=5 PrologTimeout=90 EpilogTimeout=90",
        "JobRequeue=0 PrologFlags=Alloc,ForceRequeueOnFail",
        "SuspendTime=INFINITE",
        "SuspendTime=600 SuspendExcStates=down,drain SlurmctldParameters=idle_on_node_suspend",
        'Prolog="OURS/prolog"\nProlog=/bin/true',
    ],
)
def test_the_manuals_lines_and_harmless_changes_get_no_advice(files, lines):
    assert files.check(lines) == ([], "")


@pytest.mark.parametrize(
    ("lines", "hooks", "said"),
    [
        ("HealthCheckInterval=3600", "", "site.conf:1 to: HealthCheckInterval=120"),
        ("HealthCheckNodeState=START_ONLY", "", "site.conf:1 to: HealthCheckNodeState=ANY\n"),
        ("HealthCheckNodeState=NONDRAINED_IDLE,CYCLE", "", "from drained nodes"),
        ("HealthCheckNodeState=IDLE,MIXED,ALLOC", "", "from nodes that are DOWN"),
        ("\nBatchStartTimeout=30 KillWait=5", "", "site.conf:2 to: BatchStartTimeout=90 KillWait=5"),
        ("", "daemon-flags = --probe.timeout=60s", "to: BatchStartTimeout=150"),
        ("", "prolog-timeout = 200", "to: BatchStartTimeout=230"),
        ("", "\nProlog_Timeout: 7", "Remove HERE/slurm-hooks.conf:2."),
        ("PrologTimeout=30", "", "site.conf:1 to: PrologTimeout=90"),
        ("PrologEpilogTimeout=30", "leftover-wait = 100", "site.conf:1 to: PrologEpilogTimeout=130"),
        ("EpilogTimeout=30", "", "site.conf:1 to: EpilogTimeout=90"),
        ("HealthCheckTimeout=20", "", "site.conf:1 to: HealthCheckTimeout=60"),
        ("", "check-timeout = 2m", "slurm-hooks.conf:1 to: check-timeout = 45"),
        ("SchedulerParameters=bf_window=60,\\\nDefer", "", "=bf_window=60,Defer,nohold_on_prolog_fail"),
        ("JobRequeue=0\nPrologFlags=X11", "", "site.conf:2 to: PrologFlags=X11,ForceRequeueOnFail"),
        ("PrologFlags=Serial,Alloc", "", "site.conf:1 to: PrologFlags=Alloc"),
        ("TaskPlugin=task/affinity", "", "site.conf:1 to: TaskPlugin=task/affinity,task/cgroup"),
        ("TaskPlugin=task/none", "numbering = pci", "Remove HERE/slurm-hooks.conf:1."),
        ("NodeName=n1 Gres=gpu:4", "", "slurm-hooks.conf: numbering = device-files"),
        ("PartitionName=p SuspendTime=60\nSuspendExcStates=DOWN", "", "to: SuspendExcStates=DOWN,DRAIN"),
        ("SlurmctldParameters=idle_on_node_suspend,cloud_dns", "", "to: SlurmctldParameters=cloud_dns"),
        ("SlurmdUser=ann", "", "to: SlurmdUser=root"),
        ("", "repair = reset", "no nvidia-smi on the hooks' path"),
        ("ResumeTimeout=1800", "repair = reboot", "slurm.conf: RebootProgram=/usr/sbin/reboot"),
        ("RebootProgram=/sbin/reboot", "repair = reboot", "slurm.conf: ResumeTimeout=1800"),
        ("RebootProgram=x\nResumeTimeout=900", "repair = reboot\naccept-demo = yes", "slurm-hooks.conf:2."),
    ],
)
def test_a_setting_that_defeats_the_hooks_comes_with_the_line_to_write(files, lines, hooks, said):
    kinds, text = files.check(lines, hooks)
    assert set(kinds) == {"Advice"}
    assert said in text


def test_devices_must_be_constrained_in_cgroup_conf(files):
    (files.folder / "cgroup.conf").write_text("\nConstrainDevices=no\n")
    assert "Change HERE/cgroup.conf:2 to: ConstrainDevices=yes" in files.check()[1]


def test_an_old_slurm_is_given_no_key_that_it_would_refuse(files):
    text = files.check("JobRequeue=0\nSuspendTime=60", release="22.05.8")[1]
    assert "to: JobRequeue=1" in text
    assert "SuspendExcNodes" in text


@pytest.mark.parametrize(
    ("key", "line"),
    [
        ("Prolog", "Prolog=OURS/prolog"),
        ("Epilog", "Epilog=OURS/epilog"),
        ("HealthCheckProgram", "HealthCheckProgram=OURS/healthcheck"),
        ("HealthCheckInterval", "HealthCheckInterval=120"),
        ("GresTypes", "GresTypes=gpu"),
    ],
)
def test_a_missing_line_is_not_wired(files, key, line):
    kinds, text = files.check(without=[key])
    assert kinds == ["Not wired"]
    assert text.endswith(f"Add to HERE/slurm.conf: {line}\n")


@pytest.mark.parametrize(
    ("lines", "release", "kind", "said"),
    [
        ("Prolog=OURS/epilog", "24.11", "Not wired", "to: Prolog=OURS/prolog"),
        ("Prolog=/no/such/file", "24.11", "Not wired", "which does not exist"),
        ("Prolog=HERE/gres.conf", "24.11", "Not wired", "chmod +x HERE/gres.conf"),
        ("Prolog=HERE/empty.d/*.sh", "24.11", "Not wired", "ln -s OURS/prolog HERE/empty.d/gpu-health.sh"),
        ("Prolog=HERE/scontro*", "24.11", "Not wired", "ln -s OURS/prolog HERE/scontrogpu-health"),
        ("Prolog=OURS/prolog\nProlog=/bin/true", "23.11", "Not wired", "OURS/prolog || exit 1; exec /bin/true"),
        ("Prolog=OURS/prolog\nProlog=/bin/true", "", "Can't tell", "before 24.05"),
        ("Prolog=OURS/prolog\nProlog=/no/such/file", "24.11", "Advice", "Slurm drains this node"),
        ("Prolog=/bin/true", "24.11", "Not wired", "Add to HERE/slurm.conf: Prolog=OURS/prolog"),
        ("Prolog=scontrol", "22.05", "Not wired", "to: Prolog=HERE/scontrol"),
        ("HealthCheckProgram=OURS/health*", "24.11", "Not wired", "which does not exist"),
        ("HealthCheckProgram=/bin/ls", "24.11", "Can't tell", "OURS/healthcheck; exec /bin/ls"),
    ],
)
def test_a_line_that_does_not_lead_to_the_hook(files, lines, release, kind, said):
    kinds, text = files.check(lines, release=release)
    assert kinds == [kind]
    assert said in text


def test_a_link_in_a_relative_glob_is_wired_but_a_lone_copy_is_not(files):
    files.script("prolog.d/10-site", "exit 0")
    (ours := files.folder / "prolog.d/50-gpu").symlink_to(HOOKS / "prolog")
    assert files.check("Prolog=prolog.d/*") == ([], "")
    ours.unlink()
    shutil.copy(HOOKS / "prolog", ours)
    kinds, text = files.check("Prolog=prolog.d/*")
    assert kinds == ["Not wired"]
    assert "ln -sf OURS/prolog HERE/prolog.d/50-gpu" in text


@pytest.mark.parametrize(
    ("script", "kinds"),
    [
        ("mkdir /scratch/x\nOURS/prolog", []),
        ("OURS/prolog || exit 1; exec /bin/ls", []),
        ("OURS/prolog && /bin/ls", []),
        ('HOOKS="OURS"\nexec env A=b "${HOOKS}/prolog" 2>>/var/log/x', []),
        ("set -eu\nOURS/prolog\n/bin/ls", []),
        ("OURS/prolog\nstatus=$?\n/bin/ls\nexit $status", []),
        ("run-parts HERE/parts", []),
        ('for part in HERE/parts/*; do\n"$part" || exit\ndone', []),
        ("gpu-health-exporter slurm prolog", []),
        ("OURS/prolog\nexit 0", ["Advice"]),
        ("OURS/prolog; exec /bin/ls", ["Advice"]),
        ("OURS/prolog || true", ["Advice"]),
        ("OURS/prolog | logger", ["Advice"]),
        ("OURS/prolog /etc/other.conf", ["Advice"]),
        ("# OURS/prolog\n[ -x OURS/prolog ] && echo OURS/prolog", ["Not wired"]),
        ('"$(dirname "$0")/inner"', ["Can't tell"]),
        ("HERE/wrapper", ["Can't tell"]),
        ("touch HERE/ran; python3 -c 'pass\n'", ["Can't tell"]),
    ],
)
def test_a_sites_own_script_is_read_but_never_run(files, script, kinds):
    files.script("parts/gpu", "exec OURS/prolog")
    files.script("wrapper", script)
    assert files.check("Prolog=HERE/wrapper")[0] == kinds
    assert not (files.folder / "ran").exists()


def test_the_health_check_may_run_before_nhc(files):
    files.script("both", "OURS/healthcheck; exec /usr/sbin/nhc")
    assert files.check("HealthCheckProgram=HERE/both") == ([], "")


def test_nothing_is_certain_while_an_included_file_is_unread(files):
    assert files.check("Include gone.conf", without=["Prolog"])[0] == ["Can't tell", "Can't tell"]


@pytest.mark.parametrize("value", ["", "\0", "/a\0*", "[", "*", "/", "9" * 5000, "²", '"a b"', "/dev/zero", "\x1b[2J"])
def test_no_value_breaks_a_rule(files, value):
    keys = "Prolog Epilog HealthCheckProgram HealthCheckInterval BatchStartTimeout EpilogTimeout NodeHostname GresTypes"
    assert (
        "GresTypes lacks gpu"
        in files.check("".join(f"{key}={value}\n" for key in keys.split()) + f"Include {value}")[1]
    )


@pytest.mark.slow
def test_the_exit_status_and_the_report(files):
    files.write("SchedulerParameters=\x1b[2J", "url =\ndry-run = yes")
    done = files.command()
    assert done.returncode == 0
    for said in (
        "dry-run is on",
        "the Prolog gets 87 s",
        "Epilog has no time limit",
        "\ufffd[2J,nohold_on_prolog_fail",
    ):
        assert said in done.stdout

    files.write(hooks="url =", without=["Epilog"])
    assert files.command().returncode == 1

    files.write(hooks="url =\nresume = maybe", without=["Epilog"])
    done = files.command()
    assert done.returncode == 2
    assert "Not wired: Epilog" in done.stdout
    assert "slurm-hooks.conf:2: resume" in done.stderr

    files.hooks_conf.write_text(f"url =\npath = {files.folder}")
    done = run("slurm", "check-settings", files.hooks_conf, env={"SLURM_CONF": f"{files.folder}/none"})
    assert done.returncode == 0
    assert "slurm.conf was not found" in done.stdout


@pytest.mark.slow
def test_it_says_whether_the_hooks_reach_the_daemon(files, node):
    exporter = node.start()
    hooks = f"url = {exporter.url}\naccept-demo = yes\ndaemon-flags = {shlex.join(node.paths())}"
    files.write(hooks=hooks)
    output = files.command().stdout
    assert "shares the state folder" in output
    assert "unclear" not in output

    (files.folder / "gres.conf").write_text("")
    assert "gres.conf does not show the order" in files.command().stdout

    files.write(hooks=f"{hooks} --state.dir={files.folder}")
    assert "does not use the state folder" in files.command().stdout

    exporter.stop()
    assert "The daemon does not answer" in files.command().stdout
