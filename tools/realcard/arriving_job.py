"""The step in which a job arrives while `qualify` has the GPU."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable

from tools.realcard import qualify, status
from tools.realcard.asking import new_job, pinned_to
from tools.realcard.daemon import Daemon
from tools.realcard.results import read_capped
from tools.realcard.session import Failed, Session, Skipped, wait_for

# The passes have begun once the memory in use stands still. While little is in use, it may still be compiling.
_STEADY_SECONDS, _STEADY_SECONDS_WITH_LITTLE_MEMORY = 1.0, 10.0
_PATIENCE = 20.0


def _wait_until_testing(session: Session, daemon: Daemon, uuid: str, has_ended: Callable[[], bool]) -> None:
    used, changed_at = 0, time.monotonic()
    while not has_ended():
        target = status.targets(daemon.status())[uuid]
        has_most = session.quick or used > target["memory"]["total_bytes"] / 2
        long_enough = _STEADY_SECONDS if has_most else _STEADY_SECONDS_WITH_LITTLE_MEMORY
        if (now_used := target["memory"]["used_bytes"]) != used or not status.in_use(target):
            used, changed_at = now_used, time.monotonic()
        elif time.monotonic() - changed_at > long_enough and len(target["processes"]) <= 1:
            session.notes["memory_under_qualify"] = target["memory"]
            return
        time.sleep(0.1)


def arrive_during_qualify(session: Session) -> None:
    document, (uuid, *_) = qualify.find_free(session)
    before = status.targets(document)[uuid]
    if before["compute_mode"] == "exclusive_process":
        raise Skipped("in exclusive mode, no job can arrive on a GPU that qualify has")
    job = new_job(session, pinned_to(uuid))
    job.ask("devices")
    daemon = Daemon(session, "--poll.interval=250ms", "--probe.interval=0")
    xids = status.gpu_of(daemon.status(), uuid)["xids"]
    process, output, _ = session.start(qualify.command(session, [uuid], "5m"))

    def has_ended() -> bool:
        return process.poll() is not None

    _wait_until_testing(session, daemon, uuid, has_ended)
    if has_ended():
        raise Skipped(f"qualify ended before the job came: {json.loads(read_capped(output))['summary']}")
    came_at = time.monotonic()
    job.send("start", 0)
    has_given_way = wait_for(has_ended, _PATIENCE)
    seconds = time.monotonic() - came_at
    started = session.notes["job"] = job.answer()
    session.lines.append(f"the job had its context after {started['context_seconds']:.2f} s, and a right result")
    if not has_given_way:
        raise Failed(f"qualify still ran {_PATIENCE:g} s after the job came")
    session.notes["seconds_to_give_way"] = seconds
    report = session.notes["output"] = json.loads(read_capped(output))
    session.lines.append(f"qualify ended {seconds:.1f} s after the job came: {report['interrupted']}")
    if [gpu["cause"] for gpu in report["gpus"]] != ["interrupted"] or not report["interrupted"]:
        raise Failed(f"qualify did not say that it gave way: {report['summary']}")

    wait_for(lambda: job.ask("free_bytes") > before["memory"]["free_bytes"] / 2, math.inf)
    session.notes["seconds_to_free_memory"] = seconds = time.monotonic() - came_at
    session.lines.append(f"most of the memory was free for the job after {seconds:.1f} s")
    job.exit()
    if status.gpu_of(daemon.status(), uuid)["xids"] != xids:
        raise Failed("an Xid appeared meanwhile")
