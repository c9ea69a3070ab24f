"""Writes a week of history for the demo: a card that keeps falling off the bus, and the jobs that died meanwhile."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpu_health.history import database, writer
from gpu_health.history.entries import Batch, Entry, JobStay, WatchedPeriod
from gpu_health.history.findings import xid_entry
from gpu_health.model import xids
from gpu_health.model.facts import Identity, Owner
from gpu_health.simulator.node import SimulatedNode

_HOUR = 3600.0
_REBOOTS = (118, 50)  # the reboots, in hours ago; each comes two hours after GPU 6 fell off the bus
_DOWN_FOR = 0.2  # the hours that a reboot takes
THIS_NODE = "gpu02"  # the name of the demo's node in the cluster that its jobs ran on
_PROGRESS = "step 18400 loss 2.1873\nstep 18410 loss 2.1851\n"
_LOST_A_RANK = (
    "[rank21]: torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error\n"
    "[rank14]: RuntimeError: CUDA error: unspecified launch failure\n"
)


class PastJob(NamedTuple):
    """A job that has failed."""

    name: str
    nodes: tuple[str, ...]
    failed_hours_ago: float
    hours: float  # how long the job ran
    log: str

    def times(self, now: float) -> tuple[float, float]:
        """Returns when the job began and ended. It ended a little after its failure."""
        failed_at = now - self.failed_hours_ago * _HOUR
        return failed_at - self.hours * _HOUR, failed_at + 20


JOBS = {
    "4102": PastJob("finetune", (THIS_NODE,), 120, 5, _PROGRESS + _LOST_A_RANK),
    "4388": PastJob("finetune", (THIS_NODE,), 52, 2, _PROGRESS + _LOST_A_RANK),
    "4650": PastJob("new-kernel", (THIS_NODE,), 20, 0.1, "CUDA error: an illegal memory access was encountered\n"),
    "4680": PastJob("big-batch", (THIS_NODE,), 15, 0.05, "torch.OutOfMemoryError: CUDA out of memory.\n"),
    "4702": PastJob("pretrain", ("gpu01", THIS_NODE, "gpu03", "gpu04"), 9, 3.2, _PROGRESS + _LOST_A_RANK),
}


def _stays(node_name: str, now: float) -> list[JobStay]:
    return [
        JobStay(job_id, Owner(job_id), "", *job.times(now)) for job_id, job in JOBS.items() if node_name in job.nodes
    ]


def _watch(key: str, began: float, until: float) -> WatchedPeriod:
    return WatchedPeriod(key, began, until, began_at=began, until_at=until)


def _store(state: Path, batch: Batch) -> None:
    state.mkdir(exist_ok=True)
    with database.writing(state / database.FILE_NAME) as db:
        writer.write(db, batch, 0, writer.HistoryLimits(_HOUR, 2**24))


def write_neighbour(state: Path, node: SimulatedNode, node_name: str) -> None:
    """Writes the history of a healthy node. On gpu03, a rank of job 4702 got an Xid when the other rank was lost."""
    now, card = time.time(), Identity(node.gpus[5]["address"], 5)
    unix = now - JOBS["4702"].failed_hours_ago * _HOUR + 2
    entries = [("xid", xid_entry(43, xids.XIDS[43].severity, unix, card, False, (Owner("4702"),)))]
    watch = _watch("week", now - 168 * _HOUR, now)
    _store(state, Batch("demo", entries if node_name == "gpu03" else (), watches=[watch], stays=_stays(node_name, now)))


def write(state: Path, node: SimulatedNode, pod_uid: str) -> None:
    now = time.time()

    def card(slot: int) -> Identity:
        gpu = node.gpus[slot]
        return Identity(gpu["address"], slot, gpu["uuid"], serial=gpu["serial"], minor=gpu["minor"])

    def xid(hours_ago: float, slot: int, code: int, owner: Owner, text: str, count: int = 1) -> Entry:
        entry = xid_entry(code, xids.XIDS[code].severity, now - hours_ago * _HOUR, card(slot), False, (owner,))
        return replace(entry, pid=4242, line=node.xid_line(slot, code, text), count=count)

    def fell_off(hours_ago: float, job: str, summary: str = "unavailable: gpu_lost") -> list[Entry]:
        cause = xid(hours_ago, 6, 79, Owner(job), "GPU has fallen off the bus.")
        detail = "The GPU has fallen off the bus (Xid 79)."
        counters = {"gpu_pcie_replays_total": 5210 - hours_ago * 40, "gpu_temperature_celsius": 71}
        fault = Entry("fault", cause.unix, summary, card(6), detail=detail, reason="gpu_lost", counters=counters)
        return [cause, replace(fault, owners=cause.owners, finding="hardware")]

    def rebooted(hours_ago: float) -> list[Entry]:
        unix = now - hours_ago * _HOUR
        return [
            Entry("repair", unix, "The node was rebooted", card(6), reason="reboot"),
            Entry("state", unix, "ready", card(6)),
        ]

    server = Owner(pod_uid=pod_uid, pod_namespace="serving", pod_name="triton-0")
    boots = (
        fell_off(120, "4102"),
        [*rebooted(_REBOOTS[0]), xid(75, 5, 94, server, "Contained: SM (0x1). RST: No"), *fell_off(52, "4388")],
        [
            *rebooted(_REBOOTS[1]),
            xid(20, 0, 13, Owner("4650"), "Graphics SM Warp Exception: Out Of Range Address", count=96),
            *fell_off(9, "4702", "unavailable: gpu_lost, fault_recurring"),
        ],
    )
    starts, ends = (168, *_REBOOTS), (*(hours + _DOWN_FOR for hours in _REBOOTS), 0)
    for boot, (entries, start, end) in enumerate(zip(boots, starts, ends, strict=True)):
        watch = _watch(f"{boot}", now - start * _HOUR, now - end * _HOUR)
        keyed = [(f"{boot} {place}", entry) for place, entry in enumerate(entries)]
        stays = [stay for stay in _stays(THIS_NODE, now) if watch.began < stay.began < watch.until]
        _store(state, Batch(f"demo-{boot}", keyed, watches=[watch], stays=stays))
