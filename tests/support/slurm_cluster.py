"""A real Slurm, usually with one slurmd, in a network namespace of its own. Its GPUs are links to /dev/null."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import time

from processes import family
from programs import TOOLS, missing, need
from rig import PATIENCE, becomes, soon
from slurm_site import HOOKS, write_settings

# Debian 12's Slurm is installed, and is 22.05. Debian unstable's is only unpacked, and is 26.05 or later.
OLDEST, NEWEST = RELEASES = ("oldest", "newest")
UNPACKED = TOOLS / "slurm-unstable"

HOST = socket.gethostname().split(".")[0]
ADDRESS = "127.0.0.3"  # slurmd's
GPUS = "Gres=gpu:first:1,gpu:second:1"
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
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,nohold_on_prolog_fail
SlurmctldParameters=power_save_interval=1
SlurmdParameters=config_overrides
BatchStartTimeout=120
MessageTimeout=60
StateSaveLocation={folder}/saved
SlurmdSpoolDir={folder}/spool{per_node}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
Prolog={folder}/prolog
Epilog={folder}/epilog
GresTypes=gpu
{more}
PartitionName=all Nodes=ALL Default=YES State=UP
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
    url = "http://127.0.0.1:9723"  # The daemon's default port is free in the cluster's own network.

    def __init__(self, folder, release):
        self.folder, self.release = folder, release
        self.settings = folder / "slurm-hooks.conf"
        programs = [str(UNPACKED / "programs")] if release == NEWEST else []
        self.path = os.pathsep.join([*programs, os.environ["PATH"], "/usr/sbin", "/sbin"])
        self.environment = {"PATH": self.path, "SLURM_CONF": str(folder / "slurm.conf")}
        self.inside = []  # a prefix for commands
        self._processes = []
        self._controller = self._slurmd = self._exporter = None
        self._slurmd_flags = ["-N", "n1"]

    def start(self, *lines, is_dynamic=False, can_reboot=True, neighbours=()):
        """`lines` are added to slurm.conf. A dynamic node is not in that file, and slurmd describes it instead.

        `neighbours` are the names of more nodes besides n1, each with a slurmd of its own.
        """
        if os.geteuid() != 0:
            missing("root")
        if self.release == NEWEST and not (UNPACKED / "unpacked-at").exists():
            missing("Debian unstable's Slurm")
        folder = self.folder
        if is_dynamic:
            self._slurmd_flags += ["-Z", "--conf", f"{GPUS} NodeAddr={ADDRESS}"]
        node = "MaxNodeCount=2" if is_dynamic else f"NodeName=n1 NodeHostname={HOST} NodeAddr={ADDRESS} CPUs=2 {GPUS}"
        lines = [node, *lines, *[f"RebootProgram={folder}/reboot"] * can_reboot]
        for place, name in enumerate(neighbours, 1):
            lines.append(f"NodeName={name} NodeAddr=127.0.3.{place} Port={7000 + place} CPUs=2 {GPUS}")
        self._write_files(lines, per_node="-%n" if neighbours else "")
        holder = self._spawn("unshare", "--net", "sleep", "infinity")
        soon(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        self.inside = [need("nsenter"), f"--net=/proc/{holder.pid}/ns/net"]
        self.run("ip", "link", "set", "lo", "up")
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or getaddrinfo finds no IPv4

        self.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        self._spawn("munged", "-F", "--force", *(f"--{flag}={folder}/munge.{x}" for flag, x in files.items()))
        soon((folder / "munge.sock").exists)
        self._controller = self._spawn("slurmctld", "-D")
        soon(lambda: self.run("ss", "--no-header", "--listening", "--tcp"))  # Slurm's clients wait long to try again.
        self.start_slurmd()
        for name in neighbours:
            self._spawn("slurmd", "-D", "-d", self.find("slurmstepd"), "-N", name, log=f"slurmd-{name}")
        soon(lambda: all(self.states(name) - {"dynamic_norm"} == {"idle"} for name in ("n1", *neighbours)))

    def set_hooks(self, node, file=None, **changes):
        """Writes the hooks' settings, with a known numbering, and with waits that don't depend on the machine."""
        settings = {"slurm_conf": self.environment["SLURM_CONF"], "path": self.path, "numbering": "device-files"}
        write_settings(file or self.settings, node, **settings | changes)

    def start_daemon(self, node, *flags):
        self._exporter, node.program = node.program, [*self.inside, *node.program]
        node.start(
            f"--web.listen-address={self.url.removeprefix('http://')}", "--probe.interval=1h", *flags, ready=False
        )
        node.program = self._exporter
        soon(lambda: self.status()["ready"])

    def status(self):
        """The daemon's status."""
        check = [*self._exporter, "check", "--url", self.url, "--format=json"]
        return json.loads(self.run("sh", "-c", '"$@" || :', "-", *check))

    def start_slurmd(self, *flags):
        self.run("ip", "route", "flush", "table", "local", "type", "unreachable")
        self._slurmd = self._spawn("slurmd", "-D", "-d", self.find("slurmstepd"), *self._slurmd_flags, *flags)

    def stop_slurmd(self):
        """Its address becomes unreachable too, because the controller would retry a refused connection for 10 s."""
        self.run("ip", "route", "replace", "unreachable", ADDRESS, "table", "local")
        self._end(self._slurmd)

    def ask_for_reboot(self, *options):
        # Slurm would take a boot in the same second for the one that it asks for. After a resume it has no boot time,
        # until slurmd has registered again.
        soon(lambda: 0 < self.boot_time() <= time.time() - 2)
        self.run("scontrol", "reboot", *options, "n1")

    def wait_for_reboot_program(self):
        soon((asked := self.folder / "reboot.asked").exists)
        asked.unlink()

    def boot(self):
        """Starts slurmd as on a node that has just booted, and waits until the controller knows that."""
        self.stop_slurmd()
        # Slurm keeps whole seconds, and works the boot time out from the node's uptime, which can lose one of them.
        stopped = int(time.time())
        soon(lambda: time.time() >= stopped + 2)
        # A real node registers long after its boot. If both were in one second, the same rounding could later put the
        # boot after the registration, and Slurm would take that for a second, unexpected reboot.
        self._controller.send_signal(signal.SIGSTOP)
        try:
            (pid_file := self.folder / "slurmd-n1.pid").unlink(missing_ok=True)
            self.start_slurmd("-b")
            soon(pid_file.exists)
            started = int(time.time())
            soon(lambda: time.time() >= started + 1.1)
        finally:
            self._controller.send_signal(signal.SIGCONT)
        soon(lambda: self.boot_time() > stopped and not self.states() & {"not_responding", "reboot_issued"})

    def _write_files(self, lines, per_node):
        folder = self.folder
        if self.release == NEWEST:
            lines = [*lines, f"PluginDir={UNPACKED}/usr/lib/x86_64-linux-gnu/slurm-wlm"]
            (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        (folder / "spool").mkdir()
        config = CONFIG.format(folder=folder, host=HOST, per_node=per_node, more="\n".join(lines))
        (folder / "slurm.conf").write_text(config)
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
        (folder / "reboot").write_text('#!/bin/sh\ntouch "$0.asked"\n')
        (folder / "reboot").chmod(0o755)
        (folder / "results").touch()
        self.health_checks(False)

    def find(self, program):
        return shutil.which(program, path=self.path) or missing(program)

    def _spawn(self, program, *arguments, log=None):
        with (self.folder / f"{log or program}.log").open("ab") as file:
            command = [*self.inside, self.find(program), *arguments]
            self._processes.append(
                subprocess.Popen(command, env=self.environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
            )
        return self._processes[-1]

    def _end(self, process):
        if process.poll() is None:
            for pid in family(process.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        process.wait()

    def run(self, program, *arguments):
        command = [*self.inside, self.find(program), *arguments]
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

    def _show(self, name, how):
        # With a single name, sinfo can show MIXED long after the node's last job has ended.
        return self.run("sinfo", "--noheader", "--Node", f"--nodes={name},{name}", "--partition=all", how)

    def standing(self, name="n1"):
        """The node's state and reason. It leaves out the "*" that a resumed node has until slurmd next answers."""
        return re.sub(r"^(\w+)\*", r"\1", self._show(name, "--format=%T %E"))

    def states(self, name="n1"):
        """The node's state and all its flags."""
        return set(self._show(name, "--Format=StateComplete:0").split("+"))

    def reason(self, name="n1"):
        return self._show(name, "--format=%E")

    def boot_time(self):
        """As a Unix time. It is 0 if Slurm has none."""
        shown = self.run("env", "SLURM_TIME_FORMAT=%s", "scontrol", "show", "node", "n1")
        return int(found[1]) if (found := re.search(r"\bBootTime=([0-9]+)", shown)) else 0

    def update(self, *changes, name="n1"):
        self.run("scontrol", "update", f"NodeName={name}", *changes)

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
        self.start_health_check("n1", self.settings).wait(2 * PATIENCE)
        return self.standing()

    def start_health_check(self, name, settings):
        """The node needs no slurmd for this. Returns the process."""
        command = ["env", f"SLURMD_NODENAME={name}", HOOKS / "healthcheck", settings]
        return self._spawn(*command, log="healthcheck")

    def log(self, hook):
        return (self.folder / f"{hook}.log").read_text()

    def after_health_checks(self):
        """Lets one run from start to end: for showing that something stays as it is."""
        before = len(self.runs("healthcheck"))
        soon(lambda: len(self.runs("healthcheck")) >= before + 2)

    def close(self):
        try:
            if any(self.folder.glob("slurmd-*.pid")):  # a job's processes are not slurmd's descendants
                self.run("scancel", "--partition=all")
                becomes(self.jobs, [])
        finally:
            for process in reversed(self._processes):
                self._end(process)
            for log in self.folder.glob("*.log"):
                print(log.name, log.read_text(errors="replace")[-2500:], sep="\n")
