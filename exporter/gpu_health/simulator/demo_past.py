"""Writes a week of history for the demo: a card that keeps falling off the bus, and the Xids that hit some jobs."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from gpu_health.history import database, writer
from gpu_health.history.answer import xid_entry
from gpu_health.history.entries import Batch, Entry, WatchedPeriod
from gpu_health.model import xids
from gpu_health.model.facts import Identity, Owner
from gpu_health.simulator.node import SimulatedNode

_HOUR = 3600.0
_REBOOTS = (118, 50)  # the reboots, in hours ago; each comes two hours after GPU 6 fell off the bus
_DOWN_FOR = 0.2  # the hours that a reboot takes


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
    state.mkdir(exist_ok=True)
    starts, ends = (168, *_REBOOTS), (*(hours + _DOWN_FOR for hours in _REBOOTS), 0)
    for boot, (entries, start, end) in enumerate(zip(boots, starts, ends, strict=True)):
        watch = WatchedPeriod(f"{boot}", now - start * _HOUR, now - end * _HOUR)
        keyed = [(f"{boot} {place}", entry) for place, entry in enumerate(entries)]
        with database.writing(state / database.FILE_NAME) as db:
            writer.write(db, Batch(f"demo-{boot}", keyed, watches=[watch]), 0, writer.HistoryLimits(_HOUR, 2**24))
