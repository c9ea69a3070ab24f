"""Runs the real hooks and the real exporter on a simulated node. Only Slurm's commands are stand-ins."""

import os
import shlex
import subprocess
import time

import pytest

from gpu_health.model.slurm_report import SlurmReport
from gpu_health.sources import slurm_hooks
from rig import PATIENCE
from slurm_site import HOOKS, write_settings

SINFO = """\
#!/bin/sh
here=${0%/*}
case $* in *NodeList*) cat "$here/others"; printf 'n1|%s|' "$(date +%s)" ;; esac
echo "$(cat "$here/state")|$(cat "$here/gres")|$(cat "$here/reason")"
"""
SCONTROL = """\
#!/bin/sh
here=${0%/*}
case $1:$3 in
listpids:) cat "$here/steps"; exit ;;
show:n1) cat "$here/shown"; exit ;;
update:State=DRAIN) sed -i 's/+drain//; s/$/+drain/' "$here/state"; printf %s "${4#Reason=}" >"$here/reason" ;;
update:State=RESUME | update:State=UNDRAIN)
  sed -i 's/+drain//; s/down/idle/' "$here/state"; printf none >"$here/reason" ;;
update:Reason=*) printf %s "${3#Reason=}" >"$here/reason" ;;
reboot:n1) sed -i 's/$/+reboot_requested/' "$here/state"; printf %s "${2#Reason=}" >"$here/reason"; set -- 1 2 Reboot ;;
*) exit 1 ;;
esac
shift 2; echo "$*" >>"$here/updates"
"""
RESUME = ["State=RESUME Reason=resumed"]
both_ways = pytest.mark.parametrize("has_daemon", [True, False], ids=["daemon", "no daemon"])


def ours(findings):
    return f"gpu-health: {findings} (auto)"


def drain(findings):
    return [f"State=DRAIN Reason={ours(findings)}"]


class Site:
    """Job 77 has Slurm's GPU 0: /dev/nvidia0, which is the simulated node's GPU 1."""

    def __init__(self, folder, node):
        self.folder, self.node, self.settings = folder, node, {}
        self.program("scontrol", SCONTROL)
        self.program("sinfo", SINFO)
        self.configure()
        self.has_steps()
        self.has_other_nodes()
        self.stands("idle")

    def program(self, name, text):
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o755)

    def configure(self, gres="gpu:2", gres_conf="Name=gpu File=/dev/nvidia[0-1]", lines="TaskPlugin=task/cgroup"):
        (self.folder / "slurm.conf").write_text(f"{lines}\nNodeName=n[1-4] Gres={gres}\n")
        (self.folder / "cgroup.conf").write_text("ConstrainDevices=yes\n")
        (self.folder / "gres.conf").write_text(gres_conf)
        (self.folder / "gres").write_text(gres or "(null)")

    def has_steps(self, *jobs):
        rows = "".join(f"4242     {job}       batch    0       0\n" for job in jobs)
        (self.folder / "steps").write_text(f"PID      JOBID    STEPID   LOCALID GLOBALID\n{rows}")

    def has_other_nodes(self, *reasons):
        """Adds a GPU node for each reason. It is drained, unless the reason is "none"."""
        states = {"none": "idle"}
        now = int(time.time())
        rows = (f"o{n}|{now}|{states.get(reason, 'idle+drain')}|gpu:2|{reason}\n" for n, reason in enumerate(reasons))
        (self.folder / "others").write_text("".join(rows))

    def stands(self, state, reason="none"):
        (self.folder / "state").write_text(f"{state}\n")
        (self.folder / "reason").write_text(reason)

    def start_daemon(self, *flags):
        exporter = self.node.start("--probe.interval=1h", *flags)
        self.settings["url"] = exporter.url
        return exporter

    def set_exclusive(self):
        for slot in range(len(self.node.gpus)):
            self.node.set(slot, mode="exclusive_process")

    def run(self, hook, status=0, gpus="0", env=None, hooks=HOOKS, **settings):
        """What the hook told Slurm to change."""
        file, updates = self.folder / "settings", self.folder / "updates"
        path = shlex.quote(f"{self.folder}:/usr/bin:/bin")
        write_settings(file, self.node, path=path, slurm_conf=self.folder / "slurm.conf", **self.settings | settings)
        updates.write_text("")
        job = {"SLURM_JOB_ID": "77", "SLURM_JOB_UID": str(os.getuid())}
        given = {"SLURM_JOB_GPUS": gpus, "CUDA_VISIBLE_DEVICES": gpus} if gpus else {}
        environment = {"SLURMD_NODENAME": "n1"} | ({} if hook == "healthcheck" else job | given) | (env or {})
        done = subprocess.run(
            [hooks / hook, file], env=environment, capture_output=True, text=True, timeout=4 * PATIENCE
        )
        self.log = done.stderr
        assert (done.returncode, "Traceback" in self.log) == (status, False), self.log
        return updates.read_text().splitlines()

    def assert_no_hook_drains(self, hooks=("healthcheck", "prolog", "epilog"), **settings):
        for hook in hooks:
            assert self.run(hook, **settings) == [], hook

    def probed(self):
        return {entry["gpu"] for entry in self.node.journal("context")}

    def report(self):
        """What the hooks have told the daemon about the node."""
        return slurm_hooks.read_report(self.node.state) or SlurmReport()

    def trouble(self, hook):
        return (self.node.state / f"slurm-{hook}.trouble").read_text()
