"""Compares the stored history with what the soak really did. No event may be lost or recorded twice."""

import time
from collections import Counter

from gpu_health.history import database, reader
from gpu_health.history.query import Query
from tools.bench.soak.page import Violation
from tools.bench.soak.stage import Stage

_EVERYTHING = Query(limit=10**6)


def _differences(stage: Stage) -> list[str]:
    with database.reading(stage.node.folder / "state" / database.FILE_NAME) as db:
        events = reader.read(db, _EVERYTHING, names=True, now_gap=None, unix=time.time())["events"]
    xids: Counter[tuple[str, int]] = Counter()
    for event in events:
        if event["xid"]:
            xids[event["pci_bus_id"], event["xid"]] += event["count"]
    faults = Counter(
        event["pci_bus_id"] for event in events if (event["kind"], event["reason"]) == ("fault", "xid_fault")
    )
    truth = stage.truth
    wrong = [
        f"Xid {xid} on {address} {xids[address, xid]} times, not {truth.xids[address, xid]}"
        for address, xid in xids | truth.xids
        if xids[address, xid] != truth.xids[address, xid]
    ]
    return wrong + [
        f"xid_fault on {address} {faults[address]} times, not {caused}"
        for address in stage.addresses
        if faults[address] != (caused := truth.xid_faults[address])
    ]


def check(stage: Stage) -> None:
    """Raises Violation if the history is wrong or damaged, or if `fault_recurring` appears too early."""
    try:
        stage.wait(lambda: not _differences(stage), "the history")
    except Violation as violation:
        wrong = "; ".join(_differences(stage))
        raise Violation(f"the history has {wrong}") if wrong else violation from None
    if damaged := list(stage.node.folder.glob("state/history.damaged*")):
        raise Violation(f"the history was set aside as {damaged[0].name}")
    for address in stage.page.label_values("gpu_condition", "pci_bus_id", reason="fault_recurring"):
        if (caused := stage.truth.hardware_faults[address]) < 3:
            raise Violation(f"{address} has fault_recurring after only {caused} hardware faults")
