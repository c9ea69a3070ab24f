"""The main loop of the repairs. A node has one incident for each of its GPUs, and then a fresh node takes its place."""

import contextlib
import random
import shutil
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tools.bench.slurm_node.node import Kind, SlurmNode
from tools.bench.soak.order import Progress
from tools.bench.soak.page import Violation
from tools.bench.soak.repairs import hook_processes
from tools.bench.soak.repairs.incident import RESET_TIMEOUT, Incident, let_a_day_pass
from tools.bench.soak.repairs.rules import Rules
from tools.bench.soak.repairs.scripts import scripts

GPUS, INTERVAL = 2, 1.5
_SETTINGS = {"require-pass": "qualify --for 2s", "reset-timeout": RESET_TIMEOUT, "leftover-wait": 1}
_DAEMON_FLAGS = ("--poll.interval=0.2", "--probe.interval=10", "--probe.settle=1")
_OTHER_NODES = 19
_VERDICTS_IN_AN_INCIDENT = 3  # An incident may take this many times the patience for one verdict.


@dataclass
class Outcome:
    """The counts and violations of one run."""

    returned: int = 0
    left_to_an_admin: int = 0
    seconds: float = 0
    caused: Counter[str] = field(default_factory=Counter)
    events: Counter[Kind] = field(default_factory=Counter)
    violations: list[str] = field(default_factory=list)

    @property
    def incidents(self) -> int:
        return self.returned + self.left_to_an_admin


def soak(folder: Path, seed: int, patience: float, progress: Progress, say: Callable[[str], None]) -> Outcome:
    """Runs the repairs. It stops at the first violation, and leaves the files of that node in the folder."""
    outcome, began, doing, all_scripts = Outcome(), time.monotonic(), "the start", scripts(seed)

    def goes_on() -> bool:
        return progress(outcome.incidents, time.monotonic() - began) < 1

    def use_up(node: SlurmNode) -> None:
        nonlocal doing
        rules = Rules(node)
        node.listeners.append(lambda kind: outcome.events.update([kind]))
        node.slurm.set_other_nodes([""] * _OTHER_NODES)
        node.start()
        node.check_every(INTERVAL)
        for slot in range(GPUS):  # A card with several faults would count as one that keeps failing.
            script, chance = next(all_scripts), random.Random(f"incident {outcome.incidents} of {seed}")
            say(doing := f"incident {outcome.incidents + 1} (GPU {slot}: {script})")
            if slot and script.is_a_new_day:
                node.wait(lambda: _age_if_at_rest(node, rules), "the hooks to end")
            is_back = Incident(node, rules, script, chance, outcome.caused).play(
                slot, _VERDICTS_IN_AN_INCIDENT * patience
            )
            for log in (node.software.hooks_log, node.software.daemon_log):
                if "Traceback" in log.read_text(errors="replace"):
                    raise Violation(f"{log.name} has a traceback")
            outcome.returned += is_back
            outcome.left_to_an_admin += not is_back
            if not (is_back and goes_on()) or script.fault.damages_memory:
                return

    try:
        while goes_on():
            with contextlib.closing(SlurmNode(folder, GPUS, _SETTINGS, _DAEMON_FLAGS)) as node:
                use_up(node)
            shutil.rmtree(folder)
    except Violation as violation:
        outcome.violations.append(f"{doing}: {violation}")
        (folder / "events.log").write_text("".join(f"{at - began:.2f} {kind}\n" for at, kind in node.events))
    outcome.seconds = time.monotonic() - began
    return outcome


def _age_if_at_rest(node: SlurmNode, rules: Rules) -> bool:
    if is_at_rest := hook_processes.bring_to_rest(node):
        let_a_day_pass(node, rules)
    return is_at_rest
