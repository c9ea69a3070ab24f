"""The step that runs `qualify`, and holds its passes to their targets."""

from __future__ import annotations

import json
import os
from typing import Any

from realcard import status
from realcard.session import Failed, Session, Skipped
from realcard.status import Document

MEMORY_TARGET = 0.8  # of the card's own copy rate
POWER_TARGET = 0.9  # of its power limit


def free_targets(document: Document, mask: str | None) -> list[str]:
    """Those whose whole card is idle, and that CUDA_VISIBLE_DEVICES certainly leaves us."""
    uuids = list(status.targets(document))
    if mask is not None and mask.split(",") != [str(number) for number in range(len(document["gpus"]))]:
        entries = tuple(entry for entry in mask.split(",") if entry.startswith(("GPU-", "MIG-")))
        uuids = [uuid for uuid in uuids if uuid.startswith(entries)]
    return [uuid for uuid in uuids if not status.why_not_free(document, uuid)]


def shares(gpu: dict[str, Any]) -> dict[str, tuple[float | None, float]]:
    """What each pass reached, if that can be known, and its target. A MIG instance is not its card's whole load."""
    memory, watts, limit = gpu["memory"], gpu["watched"]["compute_power_watts"], gpu["setting"]["power_limit_watts"]
    copy_rate = memory["copy_bytes_per_second"]
    return {
        "the memory pass, of the copy rate": (
            memory["bytes_per_second"] / copy_rate if copy_rate else None,
            MEMORY_TARGET,
        ),
        "the compute pass, of the power limit": (
            watts / limit if watts and limit and not gpu["mig_uuid"] else None,
            POWER_TARGET,
        ),
    }


def try_qualify(session: Session) -> None:
    look = json.loads(session.run(session.exporter("check", "--probe.interval=0", "--format=json")).output)
    if not (free := free_targets(look, os.environ.get("CUDA_VISIBLE_DEVICES"))):
        raise Skipped("no GPU is seen to be idle and ours")
    length = "5s" if session.quick else "45s"
    flags = [f"--gpus={','.join(free)}", f"--for={length}", "--format=json"]
    if os.environ.get("KUBERNETES_SERVICE_HOST"):  # the kit is run in a pod that was given its GPUs
        flags.append("--reserved")
    finished = session.run(session.exporter("qualify", *flags))
    session.notes["exit_status"] = finished.status
    session.notes["output"] = document = json.loads(finished.output)
    session.lines += [document["summary"], *document["notes"]]
    tested = [gpu for gpu in document["gpus"] if gpu["tested"]]
    if not tested:
        raise Skipped(document["summary"])
    if others := [gpu for gpu in tested if gpu["outcome"] not in ("passed", "slow")]:
        raise Failed(f"GPU {others[0]['gpu']}: {others[0]['message']}")
    missed = 0
    for gpu in tested:
        for name, (share, target) in shares(gpu).items():
            reached = "not known" if share is None else f"{share:.0%}"
            session.lines.append(f"GPU {gpu['gpu']}: {name}: {reached}; the target is {target:.0%}")
            missed += share is not None and share < target
    if missed and not (session.quick or session.simulated_node):  # those figures say nothing of a card
        raise Failed("a target was missed")
