"""The exporter on the simulated Slurm node: its settings, its daemon, its hooks and its processes."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpu_health.simulator.node import SimulatedNode
from tests.support import processes
from tests.support.daemon_process import ROOT, Daemon, paths_of, until
from tools.bench.slurm_node.slurmctld import NAME, Job

# The hooks start the exporter through this script. It keeps the log of every hook, also of a health check that a repair
# starts. It also tells the stand-ins when `qualify` begins and how it ends.
_EXPORTER = """\
#!/bin/sh
[ "$1" != slurm ] || exec 2>>{log}
[ "$1" = qualify ] || exec {program} "$@"
trap : TERM
test-began
{program} "$@"
status=$?
test-ended $status
exit $status
"""


class Software:
    """Starts the daemon and the hooks, and finds and kills the processes that they start."""

    def __init__(self, gpus: SimulatedNode, settings: Mapping[str, object], daemon_flags: Sequence[str]) -> None:
        self._gpus, self._flags, folder = gpus, [*paths_of(gpus), *daemon_flags], gpus.folder
        self._arguments = ["gpu_health.simulator", str(folder)]
        self.daemon_log, self.hooks_log = folder / "exporter.log", folder / "hooks.log"
        self.hooks_log.touch()
        self.daemon: Daemon | None = None
        program = shlex.join([sys.executable, "-m", *self._arguments])
        (folder / "exporter").write_text(_EXPORTER.format(program=program, log=shlex.quote(str(self.hooks_log))))
        (folder / "exporter").chmod(0o755)
        count = len(gpus.gpus)
        self._slurm_conf = folder / "slurm.conf"
        self._slurm_conf.write_text(f"TaskPlugin=task/cgroup\nNodeName={NAME} Gres=gpu:{count}\n")
        (folder / "cgroup.conf").write_text("ConstrainDevices=yes\n")
        (folder / "gres.conf").write_text(f"Name=gpu File=/dev/nvidia[0-{count - 1}]\n")
        self._file = folder / "slurm-hooks.conf"
        self._settings: dict[str, object] = {
            "exporter": folder / "exporter",
            "path": f"{folder}/bin:/usr/bin:/bin",
            "slurm-conf": self._slurm_conf,
            "daemon-flags": shlex.join(self._flags),
            "accept-demo": "yes",
            "boot-grace": 0,
            "repair": "reset, reboot",
            **settings,
        }

    def configure(self, changes: Mapping[str, object]) -> None:
        self._settings |= changes
        draft = self._file.with_suffix(".draft")
        draft.write_text("".join(f"{key} = {value}\n" for key, value in self._settings.items()))
        draft.replace(self._file)

    def start_daemon(self) -> Daemon:
        self.daemon = Daemon([*self._arguments, *self._flags], self.daemon_log)
        self.configure({"url": f"http://127.0.0.1:{self.daemon.port}"})
        return self.daemon

    def begin_boot_grace(self, seconds: float) -> None:
        """Makes the hooks treat the node as just booted. They read the real uptime, which does not restart."""
        self.configure({"boot-grace": int(time.clock_gettime(time.CLOCK_BOOTTIME) + seconds)})

    def start_hook(self, hook: str, job: Job | None = None) -> subprocess.Popen[bytes]:
        environment = {"SLURMD_NODENAME": NAME, "SLURM_CONF": str(self._slurm_conf)}
        if job:
            number = str(self._gpus.gpus[job.slot]["minor"])
            environment |= {"SLURM_JOB_ID": str(job.id), "SLURM_JOB_UID": str(os.getuid()), "SLURM_JOB_GPUS": number}
        with self.hooks_log.open("ab") as log:
            return subprocess.Popen([ROOT / "slurm" / hook, self._file], env=environment, stderr=log)

    def processes(self) -> dict[int, list[str]]:
        """Returns the command line of each hook of this node, and of each command that a hook has started.

        A background command has left its parent. It is known by the node's temporary folder, which is both in its
        arguments and in the SLURM_CONF that it has inherited from the hook.
        """
        found = {}
        for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
            if f"{self._gpus.folder}/" in (command := processes.command(pid)):
                with contextlib.suppress(OSError):
                    if os.fsencode(f"SLURM_CONF={self._slurm_conf}\0") in Path(f"/proc/{pid}/environ").read_bytes():
                        found[pid] = command.split("\0")[:-1]
        return found

    def power_off(self) -> None:
        """Kills the daemon, the hooks and all that they have started."""

        def kill_the_rest() -> bool:
            pids = [each for pid in self.processes() for each in processes.family(pid)]
            kill(pids)
            return not pids

        until(kill_the_rest, "the node's processes to end")
        if self.daemon:
            family = processes.family(self.daemon.pid) if self.daemon.process.poll() is None else []
            self.daemon.kill()
            until(lambda: not any(map(processes.alive, family)), "the daemon's children to end")


def kill(pids: Sequence[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
