"""The step `nvml-calls`, which times each NVML call that the worker makes.

Each call is timed on an idle GPU, and beside a job that allocates memory. The step also measures how much each call
delays that job.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import statistics
import time
from collections.abc import Iterator
from typing import Any

from tools.realcard import status, vacancy
from tools.realcard.asking import Conversation, new_job, pinned_to
from tools.realcard.call_timer import ANSWERS, COMMANDS
from tools.realcard.daemon import Daemon
from tools.realcard.recorded import TIMER_VARIABLE
from tools.realcard.session import Failed, Session, Skipped

# The short interval makes the worker take even its rare readings soon. The long timeout keeps the daemon from treating
# the worker as hung while the timer blocks it.
_FLAGS = ("--poll.interval=50ms", "--poll.timeout=10m", "--probe.interval=0")
_SHORTEST_LEARNING, _SHORTEST_LEARNING_IF_QUICK = 3.0, 0.5  # seconds without a new call
_LONGEST_LEARNING = 15.0
_IDLE_SECONDS, _BESIDE_SECONDS = 0.03, 0.1  # the time for which each call is repeated
_SHOWN = 12

Figures = dict[str, Any]


@contextlib.contextmanager
def _worker_with_timer(session: Session) -> Iterator[tuple[Daemon, Conversation]]:
    """Starts a daemon whose worker contains a `CallTimer`. Yields the daemon and the pipes to the timer."""
    folder = session.new_path("pipes")
    folder.mkdir()
    for name in (COMMANDS, ANSWERS):
        os.mkfifo(folder / name)
    # Opening a named pipe for both reading and writing does not wait for the other end.
    with open(folder / COMMANDS, "r+b", 0) as commands, open(folder / ANSWERS, "r+b", 0) as answers:
        daemon = Daemon(session, *_FLAGS, calls=session.new_calls_file(), variables={TIMER_VARIABLE: str(folder)})
        yield daemon, Conversation("the timer", commands, answers)


def _learn_calls(daemon: Daemon, timer: Conversation, seconds: float) -> dict[str, Figures]:
    """Returns the calls that the worker makes, and blocks the worker.

    Until then it scrapes the daemon as Prometheus would, and waits until no new call has appeared for `seconds`.
    """
    known, grew_at = 0, time.monotonic()
    end = grew_at + _LONGEST_LEARNING
    while time.monotonic() < min(grew_at + seconds, end):
        daemon.get("/metrics")
        time.sleep(0.1)
        if (count := timer.ask("count")) != known:
            known, grew_at = count, time.monotonic()
    return dict(timer.ask("take_over"))


def _is_about(name: str, index: int) -> bool:
    """Returns whether the call concerns this GPU, one of its MIG instances, or no particular GPU."""
    handle = re.search(r"<(\d+)|HandleByIndex\w*\((\d+)\)", name.replace("MigDeviceHandleByIndex", ""))
    return not handle or int(handle[1] or handle[2]) == index


def _rate(allocations: Figures) -> float:
    return float(allocations["count"] / allocations["seconds"])


def delay_for_each_call(allocations: Figures, usual_rate: float, calls: int) -> float:
    """Returns the seconds that the job lost, divided by the number of calls. Noise can make this negative."""
    return float(allocations["seconds"] - allocations["count"] / usual_rate) / calls


def _time_beside_job(session: Session, timer: Conversation, uuid: str, calls: dict[str, Figures]) -> None:
    seconds = 0.0 if session.quick else _BESIDE_SECONDS
    job = new_job(session, pinned_to(uuid))
    job.ask("devices")
    vacancy.confirm(session, [uuid])
    job.ask("start", 0)
    for name, figures in calls.items():
        session.notes["latest_call"] = name
        job.ask("make_sure_it_is_alone")
        # The job's speed may drift, so measure it again for each call.
        figures["job_alone"] = alone = job.ask("allocate", seconds)
        job.send("allocate", math.inf)
        figures["beside_job"] = beside = timer.ask("repeat", name, seconds)
        job.send("rest")
        figures["job"] = job.answer()
        job.answer()
        figures["job_delay_seconds"] = delay_for_each_call(figures["job"], _rate(alone), beside["calls"])
    job.exit()


def _table(calls: dict[str, Figures]) -> Iterator[str]:
    def microseconds(seconds: float | None) -> str:
        return f"{'' if seconds is None else round(1e6 * seconds):>12}"

    timed = {name: figures for name, figures in calls.items() if "idle" in figures}
    yield f"{len(timed)} of {len(calls)} calls were timed. The slowest, in microseconds:"
    yield f"{'idle':>12}{'beside a job':>14}{'job delayed':>12}"
    for name in sorted(timed, key=lambda name: -timed[name]["idle"]["median_seconds"])[:_SHOWN]:
        idle, beside = (timed[name].get(when, {}).get("median_seconds") for when in ("idle", "beside_job"))
        delay = timed[name].get("job_delay_seconds")
        yield f"{microseconds(idle)}  {microseconds(beside)}{microseconds(delay)}  {name[:80]}"


def time_calls(session: Session) -> None:
    document, (uuid, *_) = vacancy.find(session)
    if not status.is_node_idle(document, session.reserved):
        raise Skipped("some NVML calls lock every GPU, and someone may be using another GPU")
    index = status.gpu_of(document, uuid)["gpu"]
    with _worker_with_timer(session) as (daemon, timer):
        made = _learn_calls(daemon, timer, _SHORTEST_LEARNING_IF_QUICK if session.quick else _SHORTEST_LEARNING)
        calls = session.notes["calls"] = {name: figures for name, figures in made.items() if _is_about(name, index)}
        repeated = {name: figures for name, figures in calls.items() if figures["repeated"]}
        if not repeated:
            raise Failed("none of the worker's NVML calls succeeded")
        try:
            for name, figures in repeated.items():
                session.notes["latest_call"] = name  # If the step hangs, this names the call that hung.
                figures["idle"] = timer.ask("repeat", name, 0.0 if session.quick else _IDLE_SECONDS)
            _time_beside_job(session, timer, uuid, repeated)
        finally:
            session.lines += _table(repeated)
    rates = sorted(_rate(figures["job_alone"]) for figures in repeated.values())
    session.lines.append(
        f"alone, the job allocates {statistics.median(rates):.0f} times a second ({rates[0]:.0f} to {rates[-1]:.0f})"
    )
