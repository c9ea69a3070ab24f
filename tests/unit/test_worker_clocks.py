"""Who is charged for time in which we did not run, and when an event can have happened."""

import asyncio
import time
from unittest.mock import Mock

import pytest

from gpu_health.children.nvml.calls import NvmlCaller, Watchdog
from gpu_health.children.nvml.events import QueueClock
from gpu_health.sources.child import wait_while_running
from gpu_health.sources.nvml import NvmlSupervisor


def found_stuck_at(interval, call_began, stop=(0, 0)):
    """When a 30 s watchdog reports a call that never returns. `stop` is when the worker is stopped, and how long."""
    caller, watchdog, now = NvmlCaller(0), Watchdog(30, now=0), 0
    call = ("x", call_began)
    while not watchdog.overdue([caller], now):
        woken = now + watchdog.plan_sleep(interval)
        now = max(woken, sum(stop)) if now < stop[0] <= woken else woken
        caller.current = call if now >= call_began else None
    assert caller.is_overdue
    return now


@pytest.mark.parametrize("interval", [0.25, 5, 3600])
def test_call_is_stuck_after_the_timeout(interval):
    assert found_stuck_at(interval, call_began=7) == 37


@pytest.mark.parametrize("interval", [0.25, 5, 3600])
def test_call_gets_time_after_a_stop(interval):
    assert 1008 + 10 <= found_stuck_at(interval, call_began=7, stop=(8, 1000)) <= 1008 + 30


def test_call_that_begins_as_a_stop_ends_gets_just_its_timeout():
    assert found_stuck_at(5, call_began=1008, stop=(8, 1000)) == 1038


@pytest.mark.parametrize(
    ("empty_wait", "wait", "earliest"),
    [
        ((10, 2, 12), (12, 2, 13.75), 13.25),  # live
        ((10, 2, 12), (12, 2, 60), 12),  # stopped in the wait
        ((10, 2, 12), (60, 2, 60), 12),  # blocked between two waits
        ((10, 2, 60), (60, 2, 60), 12),  # stopped as the empty wait ended
    ],
)
def test_earliest_time_of_an_event(empty_wait, wait, earliest):
    queue = QueueClock(0)
    queue.timed_out(*empty_wait)
    assert queue.earliest(*wait) == earliest
    assert queue.earliest(wait[2], 0.001, wait[2]) == earliest  # the next in the queue may be as old


def test_wait_goes_on_after_a_stop():
    async def run():
        loop = asyncio.get_running_loop()
        answer = loop.create_future()

        def stop():
            time.sleep(1.2)
            loop.call_later(0.01, answer.set_result, None)

        loop.call_soon(stop)
        return await wait_while_running([answer], 1) < 1 and answer.done()

    assert asyncio.run(run())


def test_look_whose_answer_has_gone_stale_is_made_again():
    async def run():
        nvml, ages = NvmlSupervisor(Mock(), 5, 30, Mock()), [60, 0]

        def answer():
            nvml._waiters.polled(0, time.monotonic(), time.monotonic() - ages.pop(0))

        nvml._worker = Mock(**{"child.send": lambda _: asyncio.get_running_loop().call_soon(answer)})
        return await nvml.poll_now(0), ages

    assert asyncio.run(run()) == (True, [])
