"""The setting `require-pass`: has the node passed its test since the fault, and if not, what is to be done?"""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpu_health.common.text import iso_time, parse_time
from gpu_health.model.status import GpuStatus
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.required_test import TIMED_OUT, RequiredTest
from gpu_health.status import resume_rules
from gpu_health.status.devices import Device, all_parts
from gpu_health.status.findings import LEFTOVER
from gpu_health.status.resume_rules import Drain

QUALIFY = "qualify"
MOST_TRIES = 3  # in one drain and boot: a test may itself cause a fault, which then clears
_NO_FAULT = {LEFTOVER, "exclusive_held", "memory_full", "qualifying"}  # someone was using the GPU
_CANNOT_TELL = 3
_KILLED = (None, 128 + 9, 128 + 15)


class NextStep(NamedTuple):
    note: str = ""  # for the drain reason, where it may stand for long; none if the node may be resumed
    start: RequiredTest | None = None


def reason_to_stay_drained(hook: Hook, drain: Drain, gpus: list[GpuStatus], has_jobs: bool) -> str:
    """Why the node must stay drained, if it must. Starts the test if that is what it waits for."""
    test, trials = hook.settings.require_pass, hook.records.trials
    if not test or all(finding.what in _NO_FAULT for finding in drain.findings):
        return ""
    with hook.records.lock("trial", hook.settings.check_timeout / 12) as is_ours:
        fault, suspects = hook.records.fault_seen(), all_parts(resume_rules.to_probe(drain, gpus))
        if test[0] == QUALIFY and suspects and all(has_passed_since(part, fault) for part in suspects):
            return ""
        wanted = RequiredTest(shlex.join(test), fault, hook.records.boot_id, time.time(), tries=1)
        note, start = decide(wanted, trials.last(), has_jobs, is_free=is_ours and not hook.exporter.is_qualifying())
        if start:
            trials.start(start, *_command(hook, suspects, gpus), hook.settings.require_pass_timeout)
            hook.log.warning(f"started {start.test}; its output goes to {trials.log}")
        return note


def decide(wanted: RequiredTest, last: RequiredTest | None, has_jobs: bool, is_free: bool = True) -> NextStep:
    """`wanted` is the trial that would be the first. Unless the node `is_free`, another test has its GPUs."""
    name = _name(wanted)
    if last and last.is_running:
        return NextStep(_began(last))
    if last and last.test == wanted.test:
        if last.fault == wanted.fault and last.status == 0:
            return NextStep()
        if last.boot_id == wanted.boot_id:  # else the reboot may have been a repair
            if note := _given_up(last, is_current=last.fault == wanted.fault):
                return NextStep(f"{note}, so an admin must decide")
            wanted = wanted._replace(tries=last.tries + 1)
    if has_jobs:
        return NextStep(f"it must pass {name}, once its jobs have ended")
    return NextStep(_began(wanted), wanted) if is_free else NextStep(f"it must pass {name}")


def _given_up(last: RequiredTest, is_current: bool) -> str:
    name = _name(last)
    if is_current and last.status == TIMED_OUT:
        return f"{name} did not end within require-pass-timeout"
    if is_current and last.status not in (_CANNOT_TELL, *_KILLED):
        return f"{name} failed with exit status {last.status}"
    if last.tries < MOST_TRIES:
        return ""
    why = "could not tell" if last.status == _CANNOT_TELL else "was killed"
    return f"{name} ran {last.tries} times, and the last run {why if is_current else 'was followed by a fault'}"


def _name(trial: RequiredTest) -> str:
    return QUALIFY if trial.test.partition(" ")[0] == QUALIFY else "the site's test"


def _began(trial: RequiredTest) -> str:
    return f"it must pass {_name(trial)}, which began at {iso_time(trial.began)}"


def has_passed_since(part: Device, fault: float) -> bool:
    """Says whether the device passed `qualify` after the fault, whoever ran it."""
    result = part.status["qualify"]
    if not result or result["outcome"] not in ("passed", "slow"):
        return False
    return parse_time(result["time"]) > fault


def _command(hook: Hook, suspects: Sequence[Device], gpus: list[GpuStatus]) -> tuple[list[str], dict[str, str]]:
    """And its environment."""
    program, *arguments = hook.settings.require_pass
    environment, names = {**hook.node.environment, "SLURMD_NODENAME": hook.node.name}, [part.name for part in suspects]
    if program != QUALIFY:
        return [program, *arguments], environment | {"CUDA_VISIBLE_DEVICES": ",".join(names)}
    # The idle GPUs cost no more time, and give the suspects peers to copy to and speeds to be compared with.
    idle = [part.name for part in all_parts(gpus) if _is_idle(part)]
    return [*hook.exporter.qualify_command(list(dict.fromkeys(names + idle))), *arguments], environment


def _is_idle(part: Device) -> bool:
    status = part.status
    is_used = status["processes"] or status["allocations"] or status["unexplained_memory_bytes"] != 0
    return bool(status["available"]) and not is_used
