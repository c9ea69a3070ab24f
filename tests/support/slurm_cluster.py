"""A real one-node Slurm, in a network namespace of its own. Its GPUs are links to /dev/null."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess

from processes import family
from programs import missing, need
from rig import PATIENCE, becomes, soon
from slurm_site import HOOKS

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,nohold_on_prolog_fail
SlurmdParameters=config_overrides
BatchStartTimeout=120
MessageTimeout=60
StateSaveLocation={folder}/saved
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
HealthCheckInterval=2
HealthCheckProgram={folder}/healthcheck
Prolog={folder}/prolog
Epilog={folder}/epilog
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:first:1,gpu:second:1
PartitionName=all Nodes=n1 Default=YES State=UP
"""
# Not in the order of the node's Gres=, which is the one that counts.
GRES = """\
Name=gpu Type=second File={folder}/nvidia1
Name=gpu Type=first File={folder}/nvidia0
"""
# Hands a hook its settings, and notes each run. A file switches it off.
# Health checks come every 2 s here, and must not pile up on a slow machine.
WRAPPER = """\
#!/bin/sh
[ -e "$0.off" ] && exit 0
exec 9>"$0.lock" && flock {lock} 9 || exit 0
{hook} {settings} 2>>"$0.log"
status=$?
echo $status >>"$0.runs"
exit $status
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.settings = folder / "slurm-hooks.conf"
        self.environment = {"PATH": os.environ["PATH"], "SLURM_CONF": str(folder / "slurm.conf")}
        self.inside = []  # a prefix for commands
        self._processes = []

    def start(self):
        if os.geteuid() != 0:
            missing("root")
        folder = self.folder
        self._write_files()
        holder = self._spawn("unshare", "--net", "sleep", "infinity")
        soon(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        self.inside = [need("nsenter"), f"--net=/proc/{holder.pid}/ns/net"]
        self.run("ip", "link", "set", "lo", "up")
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or getaddrinfo finds no IPv4

        self.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        self._spawn("munged", "-F", "--force", *(f"--{flag}={folder}/munge.{x}" for flag, x in files.items()))
        soon((folder / "munge.sock").exists)
        self._spawn("slurmctld", "-D")
        self._spawn("slurmd", "-D", "-N", "n1")
        becomes(self.standing, "idle none")

    def _write_files(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=socket.gethostname().split(".")[0]))
        (folder / "gres.conf").write_text(GRES.format(folder=folder))
        for name in ("nvidia0", "nvidia1"):
            (folder / name).symlink_to(os.devnull)
        for name in ("healthcheck", "prolog", "epilog"):
            paths = {
                "hook": HOOKS / name,
                "settings": self.settings,
                "lock": "-n" if name == "healthcheck" else "-s",
            }
            (folder / name).write_text(WRAPPER.format(**{k: shlex.quote(str(v)) for k, v in paths.items()}))
            (folder / name).chmod(0o755)
            (folder / f"{name}.runs").touch()
        (folder / "results").touch()
        self.health_checks(False)

    def _spawn(self, program, *arguments):
        with (self.folder / f"{program}.log").open("wb") as log:
            command = [*self.inside, need(program), *arguments]
            self._processes.append(
                subprocess.Popen(command, env=self.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            )
        return self._processes[-1]

    def run(self, program, *arguments):
        command = [*self.inside, need(program), *arguments]
        done = subprocess.run(
            command,
            env=self.environment,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def standing(self):
        """The node's state and reason."""
        return self.run("sinfo", "--noheader", "--format=%T %E")

    def update(self, *changes):
        self.run("scontrol", "update", "NodeName=n1", *changes)

    def submit(self, gpu, script):
        return self.run("sbatch", "--parsable", f"--gres=gpu:{gpu}:1", f"--wrap={script}")

    def start_again(self, job):
        """Slurm makes a requeued job wait for two minutes."""
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now")

    def results(self):
        """What the runs of slurm_job.py have noted."""
        return (self.folder / "results").read_text().splitlines()

    def jobs(self):
        return self.run("squeue", "--noheader", "--sort=i", "--format=%i %T").splitlines()

    def runs(self, hook):
        """Its exit statuses so far."""
        return (self.folder / f"{hook}.runs").read_text().split()

    def health_checks(self, on):
        switch = self.folder / "healthcheck.off"
        switch.unlink() if on else switch.touch()

    def check_health(self):
        """Runs one now, as an admin would. Returns the node's standing."""
        self.run("env", "SLURMD_NODENAME=n1", HOOKS / "healthcheck", self.settings)
        return self.standing()

    def after_health_checks(self):
        """Lets one run from start to end: for showing that something stays as it is."""
        before = len(self.runs("healthcheck"))
        soon(lambda: len(self.runs("healthcheck")) >= before + 2)

    def close(self):
        try:
            if (self.folder / "slurmd.pid").exists():  # a job's processes are not slurmd's descendants
                self.run("scancel", "--partition=all")
                becomes(self.jobs, [])
        finally:
            for process in reversed(self._processes):
                for pid in family(process.pid):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                process.wait()
            for log in self.folder.glob("*.log"):
                print(log.name, log.read_text(errors="replace")[-2500:], sep="\n")
