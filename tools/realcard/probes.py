"""The steps that run probes directly: `raw-probe` probes each GPU, and `contexts` runs several probes at once."""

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
    """Probes each idle GPU once.

    The step fails if a probe fails. It also fails if a probe passes on a GPU that the verdict calls not available.
    """
    document, uuids = vacancy.find(session, status.why_no_probe)
    obstacles = vacancy.obstacles(session, document, status.why_no_probe)
    session.lines += [f"{uuid}: not probed, because {why}" for uuid, why in obstacles.items() if why]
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
        if child.result["outcome"] == "passed":
            peak, seconds = child.result["peak_resident_bytes"], child.result["seconds_to_exit"]
            session.lines.append(f"  it held {peak // MIB} MiB of the host's memory, and took {seconds:.2f} s to exit")
    if failed := [result for result in results if result["outcome"] != "passed"]:
        raise Failed(f"{failed[0]['uuid']}: {_described(failed[0])}")
    if misjudged := [result for result in results if result["available"] is False]:
        raise Failed(f"{misjudged[0]['uuid']}: a context works, though the verdict is {misjudged[0]['verdict']}")


def places(document: Document, uuids: list[str]) -> list[str]:
    """Returns the UUID of the target for each context. Targets take turns, for as long as they have enough memory."""

    def room(target: Document) -> int:
        if target["compute_mode"] == "exclusive_process" or not target["memory"]:
            return 1
        return max(1, int(target["memory"]["free_bytes"]) // _ROOM_FOR_A_CONTEXT)

    targets = status.targets(document)
    return [uuid for turn in range(max(COUNTS)) for uuid in uuids if turn < room(targets[uuid])]


def _start_at_once(session: Session, uuids: list[str], figures: dict[str, Any]) -> None:
    """Runs one probe for each UUID at the same time, and adds the timings to `figures`.

    First all probes start CUDA. Then the kit checks that the GPUs are still idle, which is not timed. Then all probes
    make their contexts.
    """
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
    """Times 1, 2, 4 and 8 probes that start at the same moment."""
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
            raise Failed("CUDA started, but listed no device")
        slowest = max(result["seconds"]["context"] for result in figures["probes"])
        session.lines.append(
            f"{count} at once, on {figures['gpus']} of the GPUs: CUDA started in {figures['init_seconds']:.2f} s, and "
            f"the probes then took {figures['context_seconds']:.2f} s; the slowest context took {slowest:.2f} s"
        )
