"""The simulated Slurm node. It does what slurmd, `nvidia-smi` and the hardware do, and knows what really happens."""

import itertools
import math
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from gpu_health.simulator.node import SimulatedNode
from gpu_health.slurm.settings import HookSettings
from tests.support.daemon_process import PATIENCE, until
from tools.bench.slurm_node.faults import Fault
from tools.bench.slurm_node.programs import Call, Programs, Refused
from tools.bench.slurm_node.slurmctld import Change, Job, Slurmctld
from tools.bench.slurm_node.software import Software

Kind = Literal[
    Change, "command", "check_began", "check_ended", "job_started", "job_ended", "reset_began", "reset_ended",
    "slurmd_started", "registered", "test_began", "test_passed", "test_failed",
]  # fmt: skip
T = TypeVar("T")

_CONTROLLER_PERIOD = 1.0  # Slurm's controller issues reboots and sends pings once a second.


class Event(NamedTuple):
    at: float  # on the monotonic clock
    kind: Kind


@dataclass
class Hardware:
    """How the next reset and the next boot go. Times are in seconds."""

    reset_time: float = 1.0
    reset_fails: bool = False
    boot_time: float = 1.0
    registration_time: float = 0.5  # from the end of slurmd's first health check
    boot_grace: float = HookSettings.boot_grace


class SlurmNode:
    """Runs the node until `close` is called. Hold `lock` to read or change the node.

    Each function in `listeners` is called for each event, with the lock held. If it raises an error, `wait` raises it.
    """

    def __init__(
        self, folder: Path, gpus: int, settings: Mapping[str, object], daemon_flags: Sequence[str] = ()
    ) -> None:
        self.lock = threading.RLock()
        self.gpus = SimulatedNode(folder, gpus, journal=True)
        self.slurm = Slurmctld(gpus, self._note)
        self.software = Software(self.gpus, settings, daemon_flags)
        self.hardware = Hardware()
        self.faults: dict[int, Fault] = {}  # by slot
        self.is_resetting = self.is_testing = False
        self.events: list[Event] = []
        self.listeners: list[Callable[[Kind], None]] = []
        self._interval = self._next_check = math.inf
        self._ids = itertools.count(50001)
        self._failure: Exception | None = None
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []
        functions = {
            "sinfo": self._answered_by(self.slurm.sinfo),
            "squeue": self._answered_by(self.slurm.squeue),
            "scontrol": self._answered_by(self.slurm.scontrol),
            "nvidia-smi": self._reset,
            "test-began": self._answered_by(self._note_test),
            "test-ended": self._answered_by(self._note_test),
        }
        self._programs = Programs(folder / "bin", functions, self._fail)

    def start(self) -> None:
        self.software.start_daemon().wait_until_ready()
        self._in_background(self._run_controller)

    def close(self) -> None:
        with self.lock:
            self._closing.set()
        for thread in self._threads:
            while thread.is_alive():
                self.software.power_off()
                thread.join(0.1)
        self.software.power_off()
        self._programs.close()

    def wait(self, read: Callable[[], T | None], what: str, within: float = PATIENCE) -> T:
        """Waits until `read` returns a true value. It is called with the lock held."""

        def locked() -> T | None:
            with self.lock:
                if self._failure:
                    raise self._failure
                return read()

        return until(locked, what, within, every=0.05)

    def check_every(self, interval: float) -> None:
        """Makes Slurm send health checks at this interval. The next one is a whole interval from now."""
        self._interval = interval
        self.put_off_next_check()

    def put_off_next_check(self) -> None:
        self._next_check = time.monotonic() + self._interval

    def run_hook(self, hook: str, job: Job | None = None) -> bool:
        """Runs a hook, and returns whether it exited with 0."""
        with self.lock:
            if self._closing.is_set():
                return False
            process = self.software.start_hook(hook, job)
        return process.wait() == 0

    def cause(self, fault: Fault, slot: int) -> None:
        with self.lock:
            self.faults[slot] = fault
            fault.begin(self.gpus, slot)

    def start_process(self, slot: int | None, cgroup: str = "0::/user.slice") -> int:
        """Starts a process that has CUDA open, and returns its pid. Without a slot, it has no context yet."""
        self.gpus.process(pid := next(self._ids), "python", cgroup)
        (files := self.gpus.procfs / f"{pid}/fd").mkdir()
        (files / "3").symlink_to("/dev/nvidia-uvm")
        if slot is not None:
            self.gpus.run(slot, pid, 9000)
        return pid

    def end_process(self, pid: int) -> None:
        for gpu in self.gpus.gpus:
            self.gpus.set(gpu["slot"], processes=[each for each in gpu["processes"] if each[0] != pid])
        shutil.rmtree(self.gpus.procfs / str(pid))

    def submit(self, slot: int, is_done: Callable[[Job], bool], uses_gpu: bool = True) -> Job | None:
        """Starts a job if Slurm would, and returns it. Between its Prolog and its Epilog, it runs until it is done."""
        with self.lock:
            if not self.slurm.takes_jobs or any(job.slot == slot for job in self.slurm.jobs):
                return None
            self.slurm.jobs.append(job := Job(next(self._ids), slot))
            self._in_background(lambda: self._run_job(job, is_done, uses_gpu))
            return job

    def _run_job(self, job: Job, is_done: Callable[[Job], bool], uses_gpu: bool) -> None:
        if self.run_hook("prolog", job):
            with self.lock:
                job.has_steps = True
                self._note("job_started")
                cgroup = f"0::/system.slice/slurmstepd.scope/job_{job.id}/step_0/user/task_0"
                pid = self.start_process(job.slot, cgroup) if uses_gpu else None
            self.wait(lambda: self._closing.is_set() or is_done(job), "the job to end", math.inf)
            with self.lock:
                if pid:
                    self.end_process(pid)
        with self.lock:
            if not job.has_steps and "drain" not in self.slurm.flags:
                self.slurm.drain("Prolog error")
            job.state, job.has_steps = "COMPLETING", False
        self.run_hook("epilog", job)
        with self.lock:
            self.slurm.jobs.remove(job)
            self._note("job_ended")

    def _run_controller(self) -> None:
        next_round, check = 0.0, None
        while not self._closing.wait(0.01):
            with self.lock:
                is_issued, now = False, time.monotonic()
                if now >= next_round:
                    next_round = now + _CONTROLLER_PERIOD
                    self.slurm.ping()
                    is_issued = self.slurm.issue_reboot()
                if now >= self._next_check:
                    self._next_check += self._interval
                    # With the soak's short interval, health checks would pile up on a slow machine.
                    if self.slurm.gets_health_checks and not (check and check.is_alive()):
                        check = self._in_background(self._check_health)
            if is_issued:
                self._in_background(self._reboot)

    def _check_health(self) -> None:
        self._note("check_began")
        self.run_hook("healthcheck")
        self._note("check_ended")

    def _reboot(self) -> None:
        self.software.power_off()
        if self._closing.wait(self.hardware.boot_time):
            return
        with self.lock:
            self.is_testing = False
            self.gpus.reboot()
            self._end_faults(range(len(self.gpus.gpus)), ("reset", "reboot"))
        self.software.begin_boot_grace(self.hardware.boot_grace)
        self.software.start_daemon()
        self._note("slurmd_started")
        self.run_hook("healthcheck")  # slurmd runs a health check when it starts, and registers only after that.
        self._closing.wait(self.hardware.registration_time)
        with self.lock:
            self.slurm.register()
            self._note("registered")

    def _reset(self, call: Call) -> str:
        match call.arguments:
            case ["-i", addresses, "-r"]:
                slots = [gpu["slot"] for gpu in self.gpus.gpus if gpu["address"] in addresses.split(",")]
            case _:
                raise NotImplementedError(f"nvidia-smi {call.arguments}")
        with self.lock:
            self._note("reset_began")
            self.is_resetting, seconds, fails = True, self.hardware.reset_time, self.hardware.reset_fails
        has_worked = call.lives_for(seconds) and not fails
        with self.lock:
            self.is_resetting = False
            self._end_faults(slots if has_worked else [], ("reset",))
            self._note("reset_ended")
        if not has_worked:
            raise Refused("The GPU could not be reset: Unknown Error")
        return "All done.\n"

    def _end_faults(self, slots: Sequence[int], remedies: Sequence[str]) -> None:
        for slot in slots:
            if slot in self.faults and self.faults[slot].ended_by in remedies:
                self.faults.pop(slot).end(self.gpus, slot)

    def _note_test(self, exit_status: Sequence[str]) -> str:
        """Notes the start of `qualify`, or its end if there is an exit status."""
        self.is_testing = not exit_status
        self._note("test_began" if self.is_testing else "test_passed" if exit_status[0] == "0" else "test_failed")
        return ""

    def _answered_by(self, function: Callable[[Sequence[str]], str]) -> Callable[[Call], str]:
        def answer(call: Call) -> str:
            with self.lock:
                self._note("command")
                return function(call.arguments)

        return answer

    def _note(self, kind: Kind) -> None:
        with self.lock:
            self.events.append(Event(time.monotonic(), kind))
            for listener in self.listeners:
                listener(kind)

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error

    def _in_background(self, function: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                function()
            except Exception as error:
                self._fail(error)

        (thread := threading.Thread(target=run, daemon=True)).start()
        self._threads.append(thread)
        return thread
