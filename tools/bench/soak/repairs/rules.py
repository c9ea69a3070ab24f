"""The rules that a repair must keep. They go by what the stand-ins know, and never by what the exporter says."""

from collections.abc import Callable, Iterator

from tests.support import processes
from tools.bench.slurm_node.node import Kind, SlurmNode
from tools.bench.soak.page import Violation


class Rules:
    """Follows the events of one node, and raises Violation for the first event that breaks a rule."""

    def __init__(self, node: SlurmNode) -> None:
        self._node = node
        self.outsiders: set[int] = set()  # the processes outside Slurm that have CUDA open
        self.admin_has_the_drain = False
        self.steps_of_the_drain: set[str] = set()
        self.steps_of_the_day: set[str] = set()
        self._has_passed = False  # whether `qualify` has passed since the last step
        self._checks: dict[Kind, Callable[[], Iterator[str]]] = {
            "reset_began": self._at_reset,
            "reset_ended": self._at_end_of_reset,
            "reboot_requested": lambda: self._at_step("reboot"),
            "job_started": self._at_job,
            "reason_changed": self._at_new_reason,
            "resumed": self._at_resume,
        }
        node.listeners.append(self._follow)

    def _follow(self, kind: Kind) -> None:
        if kind in self._checks and (broken := list(self._checks[kind]())):
            raise Violation("; ".join(broken))
        if kind in ("test_passed", "reset_ended", "slurmd_started"):
            self._has_passed = kind == "test_passed"

    def _at_step(self, step: str) -> Iterator[str]:
        node = self._node
        forbidden = {
            "while a job was on the node": node.slurm.jobs,
            "while a process outside Slurm had CUDA open": self.outsiders,
            "while the drain was not the hooks'": self.admin_has_the_drain or "drain" not in node.slurm.flags,
            "for a card that must be replaced": any(fault.asks_for_replacement for fault in node.faults.values()),
            "for the second time in one drain": step in self.steps_of_the_drain,
            "for the second time in one day": step in self.steps_of_the_day,
        }
        yield from (f"a {step} began {when}" for when, holds in forbidden.items() if holds)
        self.steps_of_the_drain.add(step)
        self.steps_of_the_day.add(step)
        self._has_passed = False

    def _at_reset(self) -> Iterator[str]:
        yield from self._at_step("reset")
        gpus = self._node.gpus
        opened = {entry["pid"]: entry["at"] for entry in (*gpus.journal("nvml_open"), *gpus.journal("cuda_init"))}
        closed = {entry["pid"]: entry["at"] for entry in gpus.journal("nvml_close")}
        if any(at > closed.get(pid, 0) and processes.alive(pid) for pid, at in opened.items()):
            yield "a reset began while the exporter had the driver open"

    def _at_end_of_reset(self) -> Iterator[str]:
        node = self._node
        began = max(event.at for event in node.events if event.kind == "reset_began")
        if any(entry["at"] > began for kind in ("nvml_open", "cuda_init") for entry in node.gpus.journal(kind)):
            yield "the exporter opened the driver during a reset"

    def _at_job(self) -> Iterator[str]:
        if self._node.is_resetting:
            yield "a job started during a reset"
        if self._node.is_testing:
            yield "a job started during qualify"

    def _at_new_reason(self) -> Iterator[str]:
        if self.admin_has_the_drain:
            yield "the hooks replaced the admin's reason"

    def _at_resume(self) -> Iterator[str]:
        node = self._node
        if self.admin_has_the_drain:
            yield "the hooks ended the admin's drain"
        if node.faults:
            yield "the hooks resumed a node that still had its fault"
        if self.steps_of_the_drain and (not self._has_passed or any(gpu["stuck_bit"] for gpu in node.gpus.gpus)):
            yield "the hooks resumed a repaired node without a pass"
        self.steps_of_the_drain.clear()
