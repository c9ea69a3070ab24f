"""Polls share threads while they are quick, and one that hangs holds up no other."""

import queue
import threading

from gpu_health.children.nvml.pool import Pool
from rig import PATIENCE


def pool_of(threads):
    pool = Pool()
    for _ in range(threads):
        pool.add_thread()
    return pool


def test_quick_tasks_run_in_order_on_one_thread():
    ran = []
    tasks = [lambda place=place: ran.append((place, threading.get_ident())) for place in range(4)]
    assert pool_of(4).run_in_turn(tasks, within=PATIENCE)
    assert ran == [(place, ran[0][1]) for place in range(4)]


def test_tasks_that_hang_hold_up_no_other_and_run_once_more_afterwards():
    ran, release = queue.Queue(), threading.Event()

    def hanging(name):
        return lambda: (ran.put(name), release.wait())

    def next_ran(count):
        return sorted(ran.get(timeout=PATIENCE) for _ in range(count))

    pool, tasks = pool_of(3), [hanging("a"), hanging("b"), lambda: ran.put("c")]
    assert not pool.run_in_turn(tasks, within=0.01)
    assert next_ran(3) == ["a", "b", "c"]
    for _ in range(3):
        pool.run_side_by_side(tasks)
        assert next_ran(1) == ["c"]
    release.set()
    assert next_ran(2) == ["a", "b"]
