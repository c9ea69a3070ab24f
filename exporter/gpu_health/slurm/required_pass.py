"""The rules of the setting `require-pass`.

They decide whether the node has passed the required test since its last fault, and whether to start the test.
"""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpu_health.common.text import iso_time, parse_time
from gpu_health.model.status import GpuStatus
from gpu_health.slurm.background import TIMED_OUT, BackgroundRun, FollowUp
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.settings import QUALIFY
from gpu_health.status import resume_rules
from gpu_health.status.devices import Device, all_parts
from gpu_health.status.findings import LEFTOVER
from gpu_health.status.resume_rules import Drain, ResumeObstacle

# The most runs of the test in one drain and one boot. Without a limit, a test that causes a short-lived fault would
# be started again for ever.
MAX_TRIES = 3
# These findings only mean that the GPU was in use.
_NO_FAULT = {LEFTOVER, "exclusive_held", "memory_full", "qualifying"}
_CANNOT_TELL = 3  # the exit status of a test that reached no result
_KILLED = (None, 128 + 9, 128 + 15)


class NextStep(NamedTuple):
    """What the health check must do next about the required test."""

    # Why the node stays drained, or "" if it may be resumed. The note goes into the drain reason, which may not be
    # updated soon, so the note must not contain anything that changes quickly.
    note: str = ""
    start: BackgroundRun | None = None  # the test to start now
    needs_admin: bool = False


def obstacle(
    hook: Hook, drain: Drain, gpus: list[GpuStatus], has_jobs: bool, after_a_repair: bool
) -> ResumeObstacle | None:
    """Returns why `require-pass` keeps the node drained, or None if it does not. Starts the test when it is due."""
    test, runner = hook.settings.required_test(after_a_repair), hook.records.required_test
    if not test or (not after_a_repair and all(finding.what in _NO_FAULT for finding in drain.findings)):
        return None
    with hook.records.lock("trial", hook.settings.check_timeout / 12) as has_lock:
        fault, suspects = hook.records.fault_seen(), all_parts(resume_rules.to_probe(drain, gpus))
        if test[0] == QUALIFY and suspects and all(has_passed_since(part, fault) for part in suspects):
            return None
        wanted = BackgroundRun(shlex.join(test), fault, hook.records.boot_id, time.time(), tries=1)
        is_free = has_lock and not hook.exporter.is_qualifying()
        note, start, needs_admin = decide(wanted, runner.last(), has_jobs, is_free)
        if start and hook.settings.dry_run:
            hook.log.warning(f"dry run: would start {start.command}")
        elif start:
            # A repaired node does not wait for Slurm's next health check. But a test that reached no result does, so
            # that its tries are not used up at once.
            follow_up = FollowUp(hook.exporter.health_check_command(), False) if after_a_repair else None
            command, environment = _command(hook, test, suspects, gpus)
            runner.start(start, command, environment, hook.settings.require_pass_timeout, follow_up)
            hook.log.warning(f"started {start.command}; its output goes to {runner.log}")
        return ResumeObstacle(note, needs_admin) if note else None


def decide(wanted: BackgroundRun, last: BackgroundRun | None, has_jobs: bool, is_free: bool = True) -> NextStep:
    """Decides whether the node may be resumed, must wait, or must start the test now.

    `wanted` is the run that would start now, with `tries` set to 1. `last` is the latest run. `is_free` is False if
    another test is using the GPUs.
    """
    name = _test_name(wanted)
    if last and last.is_running:
        return NextStep(_running_note(last))
    if last and last.command == wanted.command:
        if last.fault == wanted.fault and last.status == 0:
            return NextStep()
        # After a reboot the tries start again, since the node may have been repaired.
        if last.boot_id == wanted.boot_id:
            if note := _why_not_retry(last, is_current=last.fault == wanted.fault):
                return NextStep(f"{note}, so an admin must decide", needs_admin=True)
            wanted = wanted._replace(tries=last.tries + 1)
    if has_jobs:
        return NextStep(f"the node must pass {name}, once its jobs have ended")
    return NextStep(_running_note(wanted), wanted) if is_free else NextStep(f"the node must pass {name}")


def _why_not_retry(last: BackgroundRun, is_current: bool) -> str:
    """Returns why the test must not be run again, or "" if it may be.

    `is_current` is True if no fault was seen after the last run began.
    """
    name = _test_name(last)
    if is_current and last.status == TIMED_OUT:
        return f"{name} did not end within require-pass-timeout"
    if is_current and last.status not in (_CANNOT_TELL, *_KILLED):
        return f"{name} failed with exit status {last.status}"
    if last.tries < MAX_TRIES:
        return ""
    why = "reached no result" if last.status == _CANNOT_TELL else "was killed"
    return f"{name} ran {last.tries} times, and the last run {why if is_current else 'was followed by a fault'}"


def _test_name(run: BackgroundRun) -> str:
    return QUALIFY if run.command.partition(" ")[0] == QUALIFY else "the site's test"


def running_note(hook: Hook) -> str:
    """Returns the note for a node on which the required test or an admin's `qualify` is running."""
    run = hook.records.required_test.last()
    return _running_note(run) if run and run.is_running else "qualify is testing the GPUs"


def _running_note(run: BackgroundRun) -> str:
    return f"the node must pass {_test_name(run)}, which began at {iso_time(run.began)}"


def has_passed_since(part: Device, fault: float) -> bool:
    """Says whether the device passed `qualify` after the fault, whoever ran it."""
    result = part.status["qualify"]
    if not result or result["outcome"] not in ("passed", "slow"):
        return False
    return parse_time(result["time"]) > fault


def _command(
    hook: Hook, test: Sequence[str], suspects: Sequence[Device], gpus: list[GpuStatus]
) -> tuple[list[str], dict[str, str]]:
    """Returns the command line of the required test, and its environment variables."""
    program, *arguments = test
    environment, names = hook.node.environment, [part.name for part in suspects]
    if program != QUALIFY:
        return [program, *arguments], environment | {"CUDA_VISIBLE_DEVICES": ",".join(names)}
    # Idle GPUs are tested too, which takes no extra time. `qualify` can then test copies between a suspect GPU and
    # the idle GPUs, and compare their speeds.
    idle = [part.name for part in all_parts(gpus) if _is_idle(part)]
    return [*hook.exporter.qualify_command(list(dict.fromkeys(names + idle))), *arguments], environment


def _is_idle(part: Device) -> bool:
    status = part.status
    is_used = status["processes"] or status["allocations"] or status["unexplained_memory_bytes"] != 0
    return bool(status["available"]) and not is_used
