"""The steps that run probes with no verdict in between: one on each GPU, and several at once."""

from __future__ import annotations

import time
from typing import Any

from gpu_health.model.facts import MIB
from tools.realcard import status, vacancy
from tools.realcard.probe_child import ProbeChild
from tools.realcard.session import Failed, Session
from tools.realcard.status import Document

COUNTS = (1, 2, 4, 8)
_ROOM_FOR_A_CONTEXT = 1024 * MIB


def _described(result: dict[str, Any]) -> str:
    if result["outcome"] != "passed":
        return f"{result['outcome']} in the phase {result['phase']}"
    return "passed; " + ", ".join(f"{phase} {1000 * seconds:.0f} ms" for phase, seconds in result["seconds"].items())


def probe_raw(session: Session) -> None:
    """It fails if a probe fails, and also if one passes where the verdict says that no process could start."""
    document, uuids = vacancy.find(session, status.why_no_probe)
    obstacles = vacancy.obstacles(session, document, status.why_no_probe)
    session.lines += [f"{uuid}: left alone, since {why}" for uuid, why in obstacles.items() if why]
    results = session.notes["probes"] = []
    for uuid in uuids:
        target, child = status.targets(document)[uuid], ProbeChild(session, uuid)
        child.result |= {"verdict": status.verdict(target), "available": target["available"]}
        results.append(child.result)
        if child.list_devices():
            vacancy.confirm(session, [uuid], status.why_no_probe)
            child.begin_context()
            child.finish()
        session.lines.append(f"{uuid}: the verdict is {status.verdict(target)}; the probe: {_described(child.result)}")
    if failed := [result for result in results if result["outcome"] != "passed"]:
        raise Failed(f"{failed[0]['uuid']}: {_described(failed[0])}")
    if wronged := [result for result in results if result["available"] is False]:
        raise Failed(f"{wronged[0]['uuid']}: a context works, though the verdict is {wronged[0]['verdict']}")


def places(document: Document, uuids: list[str]) -> list[str]:
    """Where each further context goes: to the targets in turn, as long as they have room for it."""

    def room(target: Document) -> int:
        if target["compute_mode"] == "exclusive_process" or not target["memory"]:
            return 1
        return max(1, int(target["memory"]["free_bytes"]) // _ROOM_FOR_A_CONTEXT)

    targets = status.targets(document)
    return [uuid for turn in range(max(COUNTS)) for uuid in uuids if turn < room(targets[uuid])]


def _start_at_once(session: Session, uuids: list[str], figures: dict[str, Any]) -> None:
    """All start CUDA at once. Then, after a look at the GPUs that is not timed, all make their contexts at once."""
    children = [ProbeChild(session, uuid) for uuid in uuids]
    figures["probes"] = [child.result for child in children]
    listed = [child.list_devices() for child in children]
    if not all(listed):
        return
    figures["init_seconds"] = max(child.answered_at for child in children) - children[0].started_at
    vacancy.confirm(session, uuids)
    began = time.monotonic()
    for child in children:
        child.begin_context()
    for child in children:
        child.finish()
    figures["context_seconds"] = max(child.answered_at for child in children) - began


def time_contexts(session: Session) -> None:
    available = places(*vacancy.find(session))
    rounds = session.notes["rounds"] = []
    for count in COUNTS:
        if count > len(available):
            session.lines.append(f"{count} at once: not tried, since there is room for only {len(available)}")
            continue
        figures: dict[str, Any] = {"contexts": count, "gpus": len(set(available[:count]))}
        rounds.append(figures)
        _start_at_once(session, available[:count], figures)
        if failed := [result for result in figures["probes"] if result["outcome"] not in ("passed", "listed")]:
            raise Failed(f"with {count} at once: {_described(failed[0])}")
        if "context_seconds" not in figures:
            raise Failed("CUDA started, and listed no device")
        slowest = max(result["seconds"]["context"] for result in figures["probes"])
        session.lines.append(
            f"{count} at once, on {figures['gpus']} of the GPUs: CUDA started in {figures['init_seconds']:.2f} s, and "
            f"the probes then took {figures['context_seconds']:.2f} s; the slowest context took {slowest:.2f} s"
        )
