"""Takes a drained node's repair one step further, and says in the drain reason where the repair stands.

Each health check works this out afresh from the node's faults, its state in Slurm, and the steps that it has had.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpu_health.common.errors import UserError
from gpu_health.common.text import listed, printable
from gpu_health.model.slurm_report import RepairStage
from gpu_health.model.status import Status, gpu_label
from gpu_health.slurm import drains, incidents, reporting
from gpu_health.slurm.drain_reason import Note, parse_note
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.node_state import SlurmNodeState
from gpu_health.slurm.repair import limit, plan, steps
from gpu_health.slurm.repair.plan import Need
from gpu_health.slurm.slurm_conf import count_gpus
from gpu_health.slurm.way_back import Hold, is_being_tested
from gpu_health.sources import cuda_users
from gpu_health.status.findings import Finding
from gpu_health.status.resume_rules import Drain

# A repair gives up if nothing has happened for this many seconds, besides `boot-grace`, and no test is running.
_PATIENCE = 900.0
_LONGEST_ERROR = 70  # the most characters of an error that fit into a drain reason
_UNDER_WAY: tuple[RepairStage, ...] = ("resetting", "rebooting", "checking")  # the stages that hold a place


class Standing(NamedTuple):
    """Where a repair stands."""

    stage: RepairStage
    text: str = ""  # the note for the drain reason; empty if the reason must stay as it is
    needs_admin: bool = False


def find_need(hook: Hook, status: Status, faults: Sequence[Finding]) -> Need | None:
    """Returns the step that the faults ask for, or None if there is none or repair is off."""
    # A mistake in the settings may hide the site's own rules about what to repair.
    if not (hook.settings.repair and hook.settings.knows_when_to_resume):
        return None
    resets = (event for event in hook.records.incidents().open_events if event.kind == "reset_started")
    return plan.find_need(status, faults, _site_actions(hook), [address for each in resets for address in each.gpus])


def rehearse(hook: Hook, node_state: SlurmNodeState, status: Status, faults: Sequence[Finding]) -> None:
    """Logs the step that the faults would get, for a dry run."""
    if need := find_need(hook, status, faults):
        step = plan.why_beyond_repair(status, faults, _site_actions(hook)) or _choose(hook, node_state, status, need)
        if isinstance(step, Need):
            hook.log.warning(f"dry run: would repair {hook.node.name} with {step}, once it is empty")
        else:
            hook.log.warning(f"dry run: would not repair {hook.node.name}: {step}")


def advance(hook: Hook, before: SlurmNodeState, drain: Drain, hold: Hold) -> Standing | None:
    """Starts the next step if one is due, and updates the drain reason. Returns None if the node has no repair."""
    if hook.settings.dry_run:
        rehearse(hook, before, hold.status, hold.faults)
        return None
    incidents.catch_up(hook, before)  # This health check may have started the test.
    need = find_need(hook, hold.status, hold.faults)
    if not (need or incidents.tried_steps(hook, before)):
        return None
    next_step = _decide(hook, before, drain, hold, need)
    node_state, standing = _start(hook, before, hold, next_step) if isinstance(next_step, Need) else (before, next_step)
    if standing.stage == "gave_up":
        incidents.give_up(hook, standing.text)
    if standing.text:
        # Only `limit` gives a place. A node that has given its place up does not get it back by being checked.
        note = Note(standing.text, standing.stage in _UNDER_WAY and parse_note(node_state.reason).is_repairing)
        drains.replace_findings(hook, node_state, hold.found, hold.status, note)
    return standing


def _decide(hook: Hook, before: SlurmNodeState, drain: Drain, hold: Hold, need: Need | None) -> Need | Standing:
    """Returns the step to start now, or else where the repair stands."""
    if beyond_repair := hold.faults and plan.why_beyond_repair(hold.status, drain.findings, _site_actions(hook)):
        return _gave_up(beyond_repair)
    if not need or (hold.hands_off and incidents.tried_steps(hook, before)):
        return _after_a_step(hook, before, hold)
    if hold.hands_off:
        text = "" if hold.keeps_reason else f"{need} must wait, because {hold.hands_off}"
        return Standing("waiting", text, needs_admin=not (before.runs_jobs or is_being_tested(hook, before)))
    if not isinstance(step := _choose(hook, before, hold.status, need), Need):
        return _gave_up(hold.note or step)
    if hold.has_jobs:
        # A suspended job, or one that does not finish ending, may stay until an admin acts.
        return Standing("waiting", f"{step} follows once the jobs have ended", needs_admin=not before.runs_jobs)
    if why_not := _why_not_now(hook, before, hold.status):
        return Standing("waiting", f"{step} must wait, because {why_not}", needs_admin=True)
    return step


def _after_a_step(hook: Hook, before: SlurmNodeState, hold: Hold) -> Standing:
    """Returns the standing of a node that has had a step, and can't have or doesn't need another now."""
    last = next((event for event in reversed(hook.records.incidents().events) if event.kind != "gave_up"), None)
    # A node without a disk has no event from before its boot.
    quiet_for = abs(time.time() - last.at) if last else time.clock_gettime(time.CLOCK_BOOTTIME)
    text = hold.hands_off or hold.note or "waiting for the fault to end"
    if is_being_tested(hook, before):
        return Standing("checking", text)
    if (hold.needs_admin and not hold.hands_off) or quiet_for > _PATIENCE + hook.settings.boot_grace:
        return _gave_up(hold.note or hold.hands_off or "the node is still not fit for jobs, so an admin must decide")
    if last and last.kind == "reboot_started":
        return Standing("rebooting")
    return Standing("checking", "" if hold.keeps_reason else text)


def _choose(hook: Hook, node_state: SlurmNodeState, status: Status, need: Need) -> Need | str:
    past = plan.Past(incidents.tried_steps(hook, node_state), hook.records.incidents().last_starts())
    gpus = status["gpus"]
    # Slurm counts each MIG instance as a GPU.
    may_have_mig = count_gpus(node_state.resources) > len(gpus) or any(gpu["mig_enabled"] for gpu in gpus)
    return plan.choose(need, hook.settings.repair, past, may_have_mig, time.time())


def _why_not_now(hook: Hook, node_state: SlurmNodeState, status: Status) -> str:
    """Returns why a step would harm someone on a node that Slurm shows as empty, or "" if it would not."""
    if "MAINTENANCE" in node_state.states:
        return "the node is reserved for maintenance"
    users = (*plan.find_users(status), *cuda_users.find(hook.exporter.settings.path_procfs))
    return next(iter(users), "")


def _start(hook: Hook, before: SlurmNodeState, hold: Hold, step: Need) -> tuple[SlurmNodeState, Standing]:
    """Starts the step if `repair-limit` allows that. Returns the node's latest state, and where the repair stands."""
    has_place = limit.has_a_place(before.reason) or limit.take_a_place(hook, before, hold)
    node_state = hook.node.read_state()
    if not has_place:
        return node_state, Standing("waiting", f"{step} follows once repair-limit allows it")
    # Time has passed, in which an admin may have taken the drain over, or resumed the node for a job.
    if not (node_state.is_drained_by_hooks and parse_note(node_state.reason).is_repairing):
        return node_state, Standing("waiting")
    in_slurm = node_state.why_not_resume(has_booted_anew="DOWN" in before.states)
    if in_slurm or hook.node.has_any_job() or hook.exporter.is_paused():
        return node_state, Standing("waiting", f"{step} must wait, because the node is in use", needs_admin=True)

    started = Standing("resetting", f"resetting GPU {listed(map(gpu_label, step.gpus))}")
    started = Standing("rebooting") if step.step == "reboot" else started
    report = hook.records.report()
    reporting.note_waiting(hook, False, started.stage)  # The reboot may end this process at any moment.
    why_not = "Slurm did not take the request"
    try:
        steps.start(hook, node_state, hold, step)
    except UserError as error:
        why_not = printable(error, _LONGEST_ERROR)
    incidents.catch_up(hook, after := hook.node.read_state())
    if step.step in incidents.tried_steps(hook, after):
        return node_state, started
    hook.records.save_report(report)  # The node has waited for an admin since the first refusal.
    return node_state, _gave_up(f"the {step.step} did not start: {why_not}")


def _gave_up(why: str) -> Standing:
    return Standing("gave_up", why, needs_admin=True)


def _site_actions(hook: Hook) -> Mapping[str, str]:
    return {str(reason): action for reason, action in hook.exporter.settings.condition_action.items()}
