"""Acts out the script of one incident on a node, until the node is back in service or rightly waits for an admin."""

import functools
import json
import random
import time
from collections import Counter
from collections.abc import Callable

from gpu_health.sources.slurm_hooks import INCIDENTS_FILE
from tools.bench.slurm_node import software
from tools.bench.slurm_node.node import Hardware, Kind, SlurmNode
from tools.bench.slurm_node.slurmctld import Job
from tools.bench.soak.page import Violation
from tools.bench.soak.repairs import hook_processes
from tools.bench.soak.repairs.rules import Rules
from tools.bench.soak.repairs.scripts import Moment, Script

RESET_TIMEOUT = 8.0
_HANG = RESET_TIMEOUT + 3  # A reset that hangs ends by itself after this time, if nothing has killed it.
_CHECKS_TO_WATCH = 3  # the health checks for which the hooks are watched while they may do nothing
_MOST_KILLS = 4
_DAY = 25 * 3600


def let_a_day_pass(node: SlurmNode, rules: Rules) -> None:
    """Moves the starts of the steps in the hooks' stored log back by a day. The hooks must be at rest."""
    rules.steps_of_the_day.clear()
    if (file := node.gpus.folder / "state" / INCIDENTS_FILE).exists():
        log = json.loads(file.read_text())
        for event in log["events"]:
            event["at"] -= _DAY * (event["kind"] in ("reset_started", "reboot_started"))
        (draft := node.gpus.folder / "aged").write_text(json.dumps(log))
        draft.replace(file)


class Incident:
    """`caused` counts each part of the script that really took place."""

    def __init__(
        self, node: SlurmNode, rules: Rules, script: Script, chance: random.Random, caused: Counter[str]
    ) -> None:
        self._node, self._rules, self._script, self._chance, self._caused = node, rules, script, chance, caused
        self._first_event = len(node.events)
        self._admin = script.admin
        self._kills_left = _MOST_KILLS if script.victim == "hooks" else int(bool(script.victim))
        self._next_kill: float | None = None
        self._next_job = 0.0
        self._is_reset_spoilt = script.reset != "works"
        self._outsider_leaves_at: int | None = None  # a number of health checks
        self._stuck_since: int | None = None  # likewise
        self._has_aged = False

    def play(self, slot: int, patience: float) -> bool:
        """Returns whether the node is back in service."""
        node, script, chance = self._node, self._script, self._chance
        reset_time = _HANG if script.reset == "hangs" else chance.uniform(1, 6)
        node.hardware = Hardware(
            reset_time,
            reset_fails=script.reset != "works",
            boot_time=chance.uniform(0, 1),
            registration_time=chance.uniform(0, 2),
            boot_grace=chance.uniform(0, 12),
        )
        try:
            self._start_work(chance.randrange(len(node.gpus.gpus)), patience)
            node.cause(script.fault, slot)
            self._caused.update(filter(None, [script.fault.name, script.job, script.outsider]))
            node.wait(self._act, "the incident to end without an admin", patience)
        except TimeoutError as error:
            raise Violation(f"{error}; the drain reason is {node.slurm.reason!r}") from None
        finally:
            self._caused[f"a reset that {script.reset}"] += self._count("reset_began")
        return "drain" not in node.slurm.flags

    def _count(self, kind: Kind) -> int:
        return sum(event.kind == kind for event in self._node.events[self._first_event :])

    def _start_work(self, slot: int, patience: float) -> None:
        """Starts the job and the process that are there before the fault. Both stay for some time after the drain."""
        node, kind, checks = self._node, self._script.job, self._chance.randint(1, _CHECKS_TO_WATCH)
        drained_at: list[int] = []

        def is_done(_: Job) -> bool:
            if self._count("drained") and not drained_at:
                drained_at.append(self._count("check_ended"))
            return bool(drained_at) and self._count("check_ended") > drained_at[0] + checks

        if kind:
            job = node.wait(lambda: node.submit(slot, is_done, kind == "a job on a GPU"), "a free GPU", patience)
            node.wait(lambda: job.has_steps, "a job to start on the healthy node", patience)
        with node.lock:
            if kind == "a suspended job":
                job.state = "SUSPENDED"
            if outsider := self._script.outsider:
                self._rules.outsiders.add(node.start_process(slot if outsider == "a process outside Slurm" else None))

    def _act(self) -> bool:
        """Does what is due now, and returns whether the incident is over."""
        self._send_jobs()
        self._end_outsider()
        self._kill()
        self._be_the_admin()
        node = self._node
        if "drain" not in node.slurm.flags:
            self._stuck_since = None
            return not (node.faults or node.is_resetting or self._rules.outsiders) and self._has_settled()
        if self._can_hooks_finish() or node.slurm.jobs or self._rules.outsiders:
            self._stuck_since = None
            return False
        return self._has_been_watched()

    def _has_settled(self) -> bool:
        """Says whether the node is in service for good. After an admin's resume, the hooks may drain it again."""
        kinds = [event.kind for event in self._node.events[self._first_event :]]
        if "resumed" in kinds:
            return True
        last = max(place for place, kind in enumerate(kinds) if kind in ("reset_ended", "registered"))
        return kinds[last:].count("check_ended") >= _CHECKS_TO_WATCH and not self._node.is_testing

    def _has_been_watched(self) -> bool:
        """Watches a node that needs an admin for some health checks, and again after a day has passed."""
        node, checks = self._node, self._count("check_ended")
        if self._stuck_since is None or node.is_resetting or node.is_testing:
            self._stuck_since = checks
        if checks < self._stuck_since + _CHECKS_TO_WATCH:
            return False
        if self._has_aged:
            return True
        if hook_processes.bring_to_rest(node):
            let_a_day_pass(node, self._rules)
            self._has_aged, self._stuck_since = True, checks - 1
        return False

    def _can_hooks_finish(self) -> bool:
        """Says whether the steps that the node may still have, or is having, must bring it back to service."""
        node, rules, fault = self._node, self._rules, self._script.fault
        if rules.admin_has_the_drain or fault.asks_for_replacement:
            return False
        spent = rules.steps_of_the_drain | rules.steps_of_the_day
        if "reboot" not in spent or node.slurm.flags & {"reboot_requested", "reboot_issued"}:
            # Even a repair that can't succeed must go on until it has tried its steps.
            return bool(node.faults) or not fault.damages_memory
        if fault.damages_memory or fault.ended_by == "nothing":
            return False
        reset_will_do = fault.ended_by == "reset" and not self._is_reset_spoilt
        if node.faults:
            return reset_will_do and ("reset" not in spent or node.is_resetting)
        # The hooks can't know that a reset has worked if they have lost its exit status.
        return reset_will_do or bool(self._count("registered"))

    def _send_jobs(self) -> None:
        """Sends a short job now and then. Slurm starts it only while the node is in service."""
        node, now, chance = self._node, time.monotonic(), self._chance
        if now >= self._next_job:
            ends = now + chance.uniform(0, 3)
            if node.submit(chance.randrange(len(node.gpus.gpus)), lambda _: time.monotonic() > ends):
                self._next_job = now + chance.uniform(0.5, 4)

    def _end_outsider(self) -> None:
        """Ends the process outside Slurm, after it alone has kept the repair waiting for some health checks."""
        node, checks = self._node, self._count("check_ended")
        if not self._rules.outsiders or node.slurm.jobs or "drain" not in node.slurm.flags:
            return
        self._outsider_leaves_at = self._outsider_leaves_at or checks + _CHECKS_TO_WATCH
        if checks >= self._outsider_leaves_at:
            node.end_process(self._rules.outsiders.pop())

    def _kill(self) -> None:
        victim, now = self._script.victim, time.monotonic()
        if not (victim and self._kills_left) or now < (self._next_kill or 0):
            return
        pids = hook_processes.find(self._node, victim)
        if pids and self._next_kill:
            software.kill(pids)
            self._caused[f"kill -9 of {victim}"] += 1
            self._kills_left, self._next_kill = self._kills_left - 1, None
            self._is_reset_spoilt |= victim != "hooks"
        elif pids:
            self._next_kill = now + self._chance.uniform(0, 5 if victim == "hooks" else 1.5)

    def _be_the_admin(self) -> None:
        """Lets the admin act once the moment has come.

        Slurm has no conditional update, so no hook can notice a change between its last look and its own request. The
        admin acts only while a hook has a look ahead of it, or while no hook runs.
        """
        node, rules = self._node, self._rules
        if not self._admin or "drain" not in node.slurm.flags or node.slurm.is_down:
            return
        act, moment = self._admin
        is_at_rest = functools.partial(hook_processes.bring_to_rest, node)
        has_come: dict[Moment, Callable[[], bool]] = {
            "after the drain": is_at_rest,
            # The health check that has just asked for a place waits for the other nodes, and then looks again.
            "as the repair is about to start": lambda: (
                "about to start" in node.slurm.reason and node.events[-1].kind == "reason_changed"
            ),
            "during the reset": lambda: node.is_resetting and is_at_rest(),
            "during the test": lambda: node.is_testing and is_at_rest(),
        }
        if not has_come[moment]():
            return
        self._admin = None
        self._caused[f"an admin {act} {moment}"] += 1
        if act == "takes the drain over":
            node.slurm.drain("I am looking into this")
            rules.admin_has_the_drain = True
        else:
            node.slurm.resume()
            rules.steps_of_the_drain.clear()
            self._next_job = 0
