"""The step `prolog`, which runs the real Prolog and Epilog on one idle GPU. Slurm's commands are stand-ins."""

from __future__ import annotations

import json
import os
import shlex
import statistics
import time

from gpu_health.simulator.world import FOLDER_VARIABLE
from tools.realcard import qualify, status
from tools.realcard.daemon import Daemon
from tools.realcard.results import read_capped
from tools.realcard.session import ROOT, Failed, Session

_JOBS = 3
_NODE = "kit"
# The hooks start the exporter with an empty environment. It needs these variables to find the kit and the driver.
_KEPT = ("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "CUDA_CACHE_DISABLE", "TMPDIR", FOLDER_VARIABLE)


class _Site:
    """A folder with all that the hooks need: their settings, Slurm's configuration, and Slurm's two commands."""

    def __init__(self, session: Session, uuid: str, gpus: int, has_daemon: bool) -> None:
        self._session, self._uuid, self._folder = session, uuid, session.new_path("slurm")
        (state := self._folder / "state").mkdir(parents=True)
        flags = [*session.path_flags(), f"--state.dir={state}"]
        # Only the process that should probe is recorded. The daemon makes no routine probe that could be counted.
        self._calls = session.new_calls_file()
        self.daemon = Daemon(session, *flags, "--probe.interval=0", calls=self._calls) if has_daemon else None
        variables = [f"{name}={value}" for name, value in session.variables(*_KEPT).items()]
        exporter = ["env", *variables, *session.python_command(None if has_daemon else self._calls)]
        self._write_program("exporter", f'exec {shlex.join(exporter)} "$@"')
        self._write_program("sinfo", f"echo 'idle|gpu:{gpus}|none'")
        self._write_program("scontrol", '[ "$1" != update ] || echo "$*" >>"${0%/*}/updates"')
        (self._folder / "slurm.conf").write_text(f"NodeName={_NODE} Gres=gpu:{gpus}\n")
        (self._folder / "gres.conf").write_text("AutoDetect=nvml\n")
        settings = {
            "exporter": shlex.quote(str(self._folder / "exporter")),
            "path": shlex.quote(f"{self._folder}:/usr/bin:/bin"),
            "slurm-conf": shlex.quote(str(self._folder / "slurm.conf")),
            "url": f"http://{self.daemon.address}" if self.daemon else "",
            "daemon-flags": shlex.join(flags),
            "boot-grace": "0",
        }
        if session.simulated_node:  # A rehearsal must not depend on the speed of its machine.
            settings |= {"accept-demo": "yes", "prolog-timeout": "50"}
        (self._folder / "settings").write_text("".join(f"{key} = {value}\n" for key, value in settings.items()))

    def _write_program(self, name: str, line: str) -> None:
        (self._folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (self._folder / name).chmod(0o755)

    def run(self, hook: str, job: int) -> float:
        """Runs a hook for a job that has the GPU, and returns the seconds that it took.

        On a healthy, idle GPU a hook logs nothing. So the step fails on any message, even if the exit status is 0.
        """
        variables = {
            "SLURMD_NODENAME": _NODE,
            "SLURM_JOB_ID": str(job),
            "SLURM_JOB_UID": str(os.getuid()),
            "SLURM_JOB_GPUS": "0",
            "CUDA_VISIBLE_DEVICES": self._uuid,
        }
        began = time.monotonic()
        command = ["sh", str(ROOT / "slurm" / hook), str(self._folder / "settings")]
        process, _, errors = self._session.start(command, variables)
        exit_status, seconds = process.wait(), time.monotonic() - began
        log = "; ".join(read_capped(errors).splitlines())
        if exit_status:
            raise Failed(f"the {hook} stopped the job: {log}")
        if (updates := self._folder / "updates").exists():
            raise Failed(f"the {hook} ran: scontrol {read_capped(updates).strip()}")
        if log:
            raise Failed(f"the {hook} logged: {log}")
        return seconds

    def count_probes(self) -> int:
        """Returns how many probes have read a right result from the GPU."""
        lines = read_capped(self._calls, 2**26).split("\n")[:-1] if self._calls.exists() else []
        return sum(json.loads(line)["answers"].get(f"[{self._uuid}] cuMemcpyDtoH_v2()") == [0, ""] for line in lines)


def try_hooks(session: Session) -> None:
    """Runs both hooks for a few jobs, first with a daemon and then without one."""
    for way, has_daemon in (("with a daemon", True), ("without a daemon", False)):
        document, free = qualify.find_free(session)
        site = _Site(session, free[0], len(status.targets(document)), has_daemon)
        times: dict[str, list[float]] = {"prolog": [], "epilog": []}
        session.notes[way] = times
        for job in range(1, 2 if session.quick else _JOBS + 1):
            probes = site.count_probes()
            times["prolog"].append(site.run("prolog", job))
            if site.count_probes() == probes:
                raise Failed(f"{way}, the prolog let the job start, but no probe of {free[0]} passed")
            times["epilog"].append(site.run("epilog", job))
        session.lines += [
            f"the {hook} {way}: median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s"
            for hook, seconds in times.items()
        ]
        if site.daemon:
            site.daemon.stop()
