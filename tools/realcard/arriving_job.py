"""The step `qualify-job`, which starts a job on a GPU while `qualify` is testing that GPU."""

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

# The passes of `qualify` have begun once the amount of memory in use stops changing. If little memory is in use,
# `qualify` may still be compiling its kernels, so the step waits longer.
_STEADY_SECONDS, _STEADY_SECONDS_WITH_LITTLE_MEMORY = 1.0, 10.0
_SECONDS_TO_GIVE_WAY = 20.0


def _wait_until_testing(session: Session, daemon: Daemon, uuid: str, has_ended: Callable[[], bool]) -> None:
    """Waits until `qualify` has begun its passes on the GPU, or has ended."""
    used, changed_at = 0, time.monotonic()
    while not has_ended():
        target = status.targets(daemon.status())[uuid]
        uses_most_memory = session.quick or used > target["memory"]["total_bytes"] / 2
        long_enough = _STEADY_SECONDS if uses_most_memory else _STEADY_SECONDS_WITH_LITTLE_MEMORY
        if (now_used := target["memory"]["used_bytes"]) != used or not status.in_use(target):
            used, changed_at = now_used, time.monotonic()
        elif time.monotonic() - changed_at > long_enough and len(target["processes"]) <= 1:
            session.notes["memory_under_qualify"] = target["memory"]
            return
        time.sleep(0.1)


def arrive_during_qualify(session: Session) -> None:
    """Starts a job beside `qualify`, and checks that the job works and that `qualify` stops soon."""
    document, (uuid, *_) = qualify.find_free(session)
    before = status.targets(document)[uuid]
    if before["compute_mode"] == "exclusive_process":
        raise Skipped("the GPU is in exclusive mode, so no job can start while qualify uses it")
    job = new_job(session, pinned_to(uuid))
    job.ask("devices")
    daemon = Daemon(session, "--poll.interval=250ms", "--probe.interval=0")
    xids = status.gpu_of(daemon.status(), uuid)["xids"]
    process, output, _ = session.start(qualify.command(session, [uuid], "5m"))

    def has_ended() -> bool:
        return process.poll() is not None

    _wait_until_testing(session, daemon, uuid, has_ended)
    if has_ended():
        raise Skipped(f"qualify ended before the job started: {json.loads(read_capped(output))['summary']}")
    came_at = time.monotonic()
    job.send("start", 0)
    has_given_way = wait_for(has_ended, _SECONDS_TO_GIVE_WAY)
    seconds = time.monotonic() - came_at
    started = session.notes["job"] = job.answer()
    session.lines.append(f"the job got a context in {started['context_seconds']:.2f} s, and a correct result")
    if not has_given_way:
        raise Failed(f"qualify was still running {_SECONDS_TO_GIVE_WAY:g} s after the job started")
    session.notes["seconds_to_give_way"] = seconds
    report = session.notes["output"] = json.loads(read_capped(output))
    session.lines.append(f"qualify ended {seconds:.1f} s after the job started: {report['interrupted']}")
    if [gpu["cause"] for gpu in report["gpus"]] != ["interrupted"] or not report["interrupted"]:
        raise Failed(f"qualify did not say that it stopped for the job: {report['summary']}")

    wait_for(lambda: job.ask("free_bytes") > before["memory"]["free_bytes"] / 2, math.inf)
    session.notes["seconds_to_free_memory"] = seconds = time.monotonic() - came_at
    session.lines.append(f"most of the memory was free for the job after {seconds:.1f} s")
    job.exit()
    if status.gpu_of(daemon.status(), uuid)["xids"] != xids:
        raise Failed("an Xid appeared during the step")
