"""Entry points for children on a simulated node, each with one thing wrong in our own code."""

import mmap
import os
import time

from gpu_health.simulator import children
from gpu_health.simulator.world import FOLDER_VARIABLE


def _while_broken(owner, name, broken):
    """For as long as the node's folder has a file named `broken`, that function is wrapped in this one."""
    working = getattr(owner, name)

    def either(*arguments, **keywords):
        if os.path.exists(f"{os.environ[FOLDER_VARIABLE]}/broken"):
            return broken(working, *arguments, **keywords)
        return working(*arguments, **keywords)

    setattr(owner, name, either)


def _raise(*_, **__):
    raise KeyError("slip")


def worker_with_bug():
    from gpu_health.children.nvml import events, main, poller, slow_readings, usage

    places = {
        "poll": (usage.UsageReader, "read"),
        "pool": (poller.Poller, "poll"),
        "slow": (slow_readings._Card, "read"),
        "events": (events.XidEventListener, "_wait"),
        "node": (main.LibraryFile, "was_replaced"),
    }
    _while_broken(*places[os.environ["WHERE"]], _raise)
    children.worker()


def worker_with_malformed_polls():
    from gpu_health.children.nvml import usage

    _while_broken(usage.UsageReader, "read", lambda read, *given, **named: read(*given, **named) | {"mode": "default"})
    children.worker()


def worker_without_sixth_polls():
    from gpu_health.children.nvml import schedule

    schedule.OCCASIONAL = 10**6
    children.worker()


def worker_with_library_file():
    with open(f"{os.environ[FOLDER_VARIABLE]}/libnvidia-ml.so.1", "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with mapping:
        children.worker()


def probe_that_starts_slowly():
    time.sleep(60)


def probe_that_aborts_at_once():
    os.abort()


def probe_without_memory():
    from gpu_health.children.probe import ptx

    def expected(*_):
        raise MemoryError

    ptx.expected = expected
    children.probe()


def probe_with_bug_in_its_error_handling():
    from gpu_health.children.probe import main

    main.exercise = main.channel.describe_bug = _raise
    children.probe()


def probe_with_malformed_answer():
    from gpu_health.children.probe import main

    main.exercise = lambda *_: main.send({"kind": "passed", "at": "now"})
    children.probe()
