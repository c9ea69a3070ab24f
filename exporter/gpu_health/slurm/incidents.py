"""Keeps the log of the node's incidents: when each began, which repair steps it had, and how it ended.

A step runs in the background or across a reboot, and any process may be killed. So an event is not written by the
process that causes it. Each health check compares the log with what it finds, and adds the events that are missing.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_health.common.files import read_text
from gpu_health.common.text import duration, parse_time, printable
from gpu_health.model.incidents import RETURNS, STARTS, EventKind, IncidentEvent, IncidentLog, RepairStep
from gpu_health.model.status import Status
from gpu_health.slurm import drain_reason
from gpu_health.slurm.background import TIMED_OUT, BackgroundRun, BackgroundRunner
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.node_state import SlurmNodeState
from gpu_health.status.devices import all_devices
from gpu_health.status.findings import Finding

_LONGEST_OUTPUT = 300  # the most characters of a failed command's output that an event keeps


class _RunEvents(NamedTuple):
    """The kinds of events that one background command gives."""

    started: EventKind
    succeeded: EventKind
    failed: EventKind


_OF_A_RESET = _RunEvents("reset_started", "reset_done", "reset_failed")
_OF_A_TEST = _RunEvents("test_started", "test_passed", "test_failed")


def tried_steps(hook: Hook, node_state: SlurmNodeState) -> tuple[RepairStep, ...]:
    """Returns the repair steps that the open incident has had.

    The drain reason names them too, because a node without a disk loses its log when it reboots.
    """
    named = drain_reason.parse_note(node_state.reason).tried if "DRAIN" in node_state.states else ()
    logged = {event.kind for event in hook.records.incidents().open_events}
    return tuple(step for step, started in STARTS.items() if step in named or started in logged)


def is_resetting(hook: Hook) -> bool:
    """Says whether a reset is under way. If its shell was killed, its pause shows whether the reset goes on."""
    if not (run := hook.records.reset.last()) or run.boot_id != hook.records.boot_id:
        return False
    may_go_on = run.status is None and abs(time.time() - run.began) < hook.settings.reset_timeout
    return run.is_running or (may_go_on and hook.exporter.is_paused())


def begin(hook: Hook, found: Sequence[Finding], status: Status) -> None:
    """Opens the incident of a new drain. During a reset, the new drain continues the incident of that reset."""
    if is_resetting(hook):
        return
    end(hook, by_admin=True)  # An admin may have ended the last drain since the last health check.
    reasons, holders = {each.what for each in found}, [status, *(each.status for each in all_devices(status["gpus"]))]
    began = [parse_time(each["since"]) for one in holders for each in one["conditions"] if each["reason"] in reasons]

    def opened(log: IncidentLog) -> IncidentLog:
        # A fault that has outlasted the last incident is counted from the end of that incident.
        now, returned = time.time(), log.last(*RETURNS)
        return replace(log, fault_at=min(now, max(min(began, default=now), returned.at if returned else 0)))

    hook.records.change_incidents(opened)


def cancel(hook: Hook) -> None:
    """Forgets the incident of a drain that was taken back at once."""
    hook.records.change_incidents(lambda log: replace(log, fault_at=None))


def end(hook: Hook, by_admin: bool) -> None:
    """Closes the open incident, if there is one."""

    def closed(log: IncidentLog) -> IncidentLog:
        log = _with_end_of_run(log, hook, hook.records.reset, _OF_A_RESET)
        # A node without a disk has lost the time of its fault, and knows only the events since its reboot.
        if (began := log.fault_at or next((event.at for event in log.open_events), None)) is None:
            return log
        was_repaired = any(event.kind != "gave_up" for event in log.open_events)
        by_the_hooks: EventKind = "returned_after_repair" if was_repaired else "returned_by_itself"
        event = _event(hook, "returned_by_admin" if by_admin else by_the_hooks)
        return log.with_event(replace(event, outage_seconds=max(0, event.at - began)))

    hook.records.change_incidents(closed)


def plan(hook: Hook, step: RepairStep, addresses: Sequence[str], cause: str) -> IncidentEvent | None:
    """Saves that the step is about to start. Returns None if that can't be saved, and then the step must not start."""
    event = replace(_event(hook, STARTS[step], cause), gpus=tuple(addresses))
    hook.records.change_incidents(lambda log: replace(log, planned=event))
    return event if hook.records.incidents().planned == event else None


def give_up(hook: Hook, why: str) -> None:
    """Logs that the repair has given up, unless the log already ends with that."""
    if [event.kind for event in hook.records.incidents().open_events[-1:]] != ["gave_up"]:
        hook.log.warning(f"the repair has given up: {why}")
        hook.records.change_incidents(lambda log: log.with_event(_event(hook, "gave_up", why)))


def catch_up(hook: Hook, node_state: SlurmNodeState) -> None:
    """Adds to the log what has become of the planned step, the reset, the reboot and the test."""
    tried = tried_steps(hook, node_state)

    def completed(log: IncidentLog) -> IncidentLog:
        log = _with_planned_step(log, hook, node_state)
        if "reboot" in tried and not any(event.kind == "reboot_started" for event in log.open_events):
            log = log.with_event(_unlogged_reboot(hook, node_state))
        if not is_resetting(hook):
            log = _with_end_of_run(log, hook, hook.records.reset, _OF_A_RESET)
        reboot = log.last("reboot_started", "reboot_done")
        if reboot and reboot.kind == "reboot_started" and reboot.boot_id != hook.records.boot_id:
            log = log.with_event(_event(hook, "reboot_done"))
        test, known = hook.records.required_test.last(), log.last("test_started")
        if tried and test and not (known and known.at == test.began):
            log = log.with_event(IncidentEvent("test_started", test.began, test.boot_id, detail=test.command))
        return _with_end_of_run(log, hook, hook.records.required_test, _OF_A_TEST)

    if tried or hook.records.incidents().planned:
        hook.records.change_incidents(completed)


def _with_planned_step(log: IncidentLog, hook: Hook, node_state: SlurmNodeState) -> IncidentLog:
    """Turns the planned step into an event if it has started, and otherwise forgets it."""
    if not (planned := log.planned):
        return log
    if planned.kind == "reset_started":
        has_started = (run := hook.records.reset.last()) is not None and run.began == planned.at
    else:  # One request to Slurm both plans the reboot and names it in the drain reason.
        is_named = "reboot" in drain_reason.parse_note(node_state.reason).tried
        has_started = is_named or planned.boot_id != hook.records.boot_id
    return replace(log.with_event(planned) if has_started else log, planned=None)


def _unlogged_reboot(hook: Hook, node_state: SlurmNodeState) -> IncidentEvent:
    """Returns the start of a reboot that only the drain reason tells of.

    Slurm has carried out a request that seemed to fail, or the node has lost its log in the reboot.
    """
    if "REBOOT_REQUESTED" in node_state.states:
        return _event(hook, "reboot_started")
    return IncidentEvent("reboot_started", time.time() - time.clock_gettime(time.CLOCK_BOOTTIME))


def _with_end_of_run(log: IncidentLog, hook: Hook, runner: BackgroundRunner, kinds: _RunEvents) -> IncidentLog:
    """Adds the end of a background command, if the log has its start and the command has ended."""
    started, run = log.last(*kinds), runner.last()
    if not (started and run and started.kind == kinds.started and started.at == run.began) or run.is_running:
        return log
    at = runner.ended_at(run)
    since_boot = max(0, time.monotonic() - (time.time() - at))
    ended = IncidentEvent(kinds.succeeded, at, run.boot_id, started.gpus, seconds_since_boot=since_boot)
    if run.status != 0:
        ended = replace(ended, kind=kinds.failed, detail=_describe_failure(run, runner, at))
        hook.log.warning(f"{run.command} has failed: {ended.detail}")
    return log.with_event(ended)


def _describe_failure(run: BackgroundRun, runner: BackgroundRunner, ended_at: float) -> str:
    if run.status == TIMED_OUT:
        how = f"It did not end within {duration(ended_at - run.began)}."
    elif run.status is None or run.status > 128:
        how = f"It was killed, at most {duration(ended_at - run.began)} after it began."
    else:
        how = f"It exited with {run.status}."
    return f"{how} {printable(' '.join(read_text(runner.log).split()), _LONGEST_OUTPUT)}".strip()


def _event(hook: Hook, kind: EventKind, detail: str = "") -> IncidentEvent:
    return IncidentEvent(kind, time.time(), hook.records.boot_id, detail=detail)
