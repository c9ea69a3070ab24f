"""The step `qualify`, which runs that command and compares the figures of its passes with their targets."""

from __future__ import annotations

import json
import os
from typing import Any

from tools.realcard import status, vacancy
from tools.realcard.session import Failed, Session, Skipped
from tools.realcard.status import Document

MEMORY_TARGET = 0.8  # the share of the card's copy rate that the memory pass must reach
# The share of the power limit that the compute pass aims for. Missing it does not fail the step, because a real job may
# draw less too.
POWER_TARGET = 0.9
_MEMORY, _POWER = "the memory pass's share of the copy rate", "the compute pass's share of the power limit"


def find_free(session: Session) -> tuple[Document, list[str]]:
    """Returns the status document and the GPUs that are idle and available, because `qualify` obeys the verdict."""
    return vacancy.find(session, lambda document, uuid, _: status.why_not_free(document, uuid))


def command(session: Session, uuids: list[str], length: str) -> list[str]:
    flags = [f"--gpus={','.join(uuids)}", f"--for={length}", "--format=json"]
    if os.environ.get("KUBERNETES_SERVICE_HOST"):  # The kit is running in a pod, which has its GPUs to itself.
        flags.append("--reserved")
    return session.exporter("qualify", *flags)


def shares(gpu: dict[str, Any]) -> dict[str, tuple[float | None, float]]:
    """Returns the share that each pass reached (None if it is unknown), and the pass's target.

    The share of power is unknown for a MIG instance, because one instance can't load a whole card.
    """
    memory, watts, limit = gpu["memory"], gpu["watched"]["compute_power_watts"], gpu["setting"]["power_limit_watts"]
    copy_rate = memory["copy_bytes_per_second"]
    return {
        _MEMORY: (memory["bytes_per_second"] / copy_rate if copy_rate else None, MEMORY_TARGET),
        _POWER: (watts / limit if watts and limit and not gpu["mig_uuid"] else None, POWER_TARGET),
    }


def exercised(gpu: dict[str, Any]) -> list[str]:
    """Returns lines that say which known answers and which kernels on peers the GPU has run."""
    lines = []
    if compute := gpu["compute"]:
        asked = ", ".join(f"{count} of {part}" for part, count in compute["known_answers"].items())
        wrong = ", ".join(dict.fromkeys(odd["unit"] for odd in compute["odd"])) or "none"
        lines.append(f"known answers: {asked}; parts with a wrong result: {wrong}")
        covered = f"{compute['covered']} of {compute['multiprocessors']} multiprocessors"
        lines.append(f"shared memory: {compute['shared_memory_bytes']} bytes on {covered}")
        rate = compute["operations_per_second"].get("bf16")
        lines.append(f"BF16: {rate / 1e12:.3g} TFLOP/s" if rate else "BF16: not run; the card or its driver is too old")
    reached = sum(bool(link["kernel_bytes"]) for link in gpu["peers"])
    return [*lines, f"peers that got data by the stores and loads of kernels: {reached}"]


def try_qualify(session: Session) -> None:
    _, free = find_free(session)
    finished = session.run(command(session, free, "5s" if session.quick else "45s"))
    session.notes["exit_status"] = finished.status
    session.notes["output"] = document = json.loads(finished.output)
    session.lines += [document["summary"], *document["notes"]]
    tested = [gpu for gpu in document["gpus"] if gpu["tested"]]
    if not tested:
        raise Skipped(document["summary"])
    session.lines += [f"GPU {gpu['gpu']}: {line}" for gpu in tested for line in exercised(gpu)]
    if others := [gpu for gpu in tested if gpu["outcome"] not in ("passed", "slow")]:
        raise Failed(f"GPU {others[0]['gpu']}: {others[0]['message']}")
    session.notes["watts"] = {gpu["uuid"]: gpu["watched"]["compute_power_watts"] for gpu in tested}
    missed = 0
    for gpu in tested:
        for name, (share, target) in shares(gpu).items():
            reached = "not known" if share is None else f"{share:.0%}"
            session.lines.append(f"GPU {gpu['gpu']}: {name}: {reached}; the target is {target:.0%}")
            missed += name == _MEMORY and share is not None and share < target
    # The figures of a quick or simulated run say nothing about a card.
    if missed and not (session.quick or session.simulated_node):
        raise Failed("the memory pass missed its target")
